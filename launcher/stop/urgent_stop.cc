#include "launcher/stop/urgent_stop.h"

#include <array>

#include "parallel/comm/mpi_wait.h"

namespace moiety {
namespace {

constexpr std::chrono::milliseconds kLookEvery{5};

// Out of the watchdog's sight, since a rank that no signal has reached joins only as the job ends.
void all_reduce_min_unwatched(std::span<int64_t> values, MPI_Comm ranks) {
  if (ranks == MPI_COMM_NULL) return;
  MPI_Request request = MPI_REQUEST_NULL;
  MPI_Iallreduce(MPI_IN_PLACE, values.data(), static_cast<int>(values.size()), MPI_INT64_T, MPI_MIN,
                 ranks, &request);
  wait_for_requests({&request, 1});
}

}  // namespace

UrgentStop::UrgentStop(const World& world, std::function<bool()> is_urgent,
                       std::function<void()> save)
    : ranks_(world.duplicate().handle()),
      is_urgent_(std::move(is_urgent)),
      save_(std::move(save)),
      thread_([this] { watch(); }) {}

UrgentStop::~UrgentStop() {
  {
    const std::lock_guard lock(mutex_);
    closing_ = true;
  }
  changed_.notify_all();
  thread_.join();
  if (ranks_ != MPI_COMM_NULL) MPI_Comm_free(&ranks_);
}

bool UrgentStop::interrupts(const std::function<void()>& work) {
  {
    const std::lock_guard lock(mutex_);
    ++works_;
    working_ = true;
  }
  try {
    work();
  } catch (const Abandoned&) {
    return close_work();
  } catch (const AgreedFailure&) {
    close_work();
    throw;
  }
  return close_work();
}

void UrgentStop::pass_exit() {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return phase_ != Phase::kVoting; });
  if (++exits_ == agreed_exit_) throw Abandoned();
}

bool UrgentStop::close_work() {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return phase_ == Phase::kWatching || phase_ == Phase::kSaved; });
  working_ = false;
  if (failure_) std::rethrow_exception(failure_);
  return phase_ == Phase::kSaved;
}

void UrgentStop::watch() {
  // The first all-reduce waits for every rank to be signalled or closing, and holds up no work.
  // The vote after it does hold up work, but is then over at once.
  for (std::array<int64_t, 1> stays{1}; true;) {
    {
      std::unique_lock lock(mutex_);
      do {
        changed_.wait_for(lock, kLookEvery, [&] { return closing_; });
      } while (!closing_ && !is_urgent_());
      stays[0] = closing_ ? 0 : 1;
    }
    all_reduce_min_unwatched(stays, ranks_);
    if (stays[0] == 0) return;
    if (wins_vote()) break;
  }
  std::exception_ptr failure;
  try {
    save_();
  } catch (const AgreedFailure&) {
    failure = std::current_exception();
  }
  const std::lock_guard lock(mutex_);
  failure_ = failure;
  phase_ = Phase::kSaved;
  changed_.notify_all();
}

// Whether all ranks are inside the same work. None leaves it, or passes an exit, during the vote.
bool UrgentStop::wins_vote() {
  std::unique_lock lock(mutex_);
  phase_ = Phase::kVoting;
  const int64_t own = working_ ? works_ : 0;
  // The minimum of a negated value gives its maximum.
  std::array votes{own, -own, -exits_};
  lock.unlock();
  all_reduce_min_unwatched(votes, ranks_);
  lock.lock();
  const bool won = votes[0] > 0 && votes[0] == -votes[1];
  if (won) agreed_exit_ = 1 - votes[2];
  phase_ = won ? Phase::kSaving : Phase::kWatching;
  changed_.notify_all();
  return won;
}

}  // namespace moiety
