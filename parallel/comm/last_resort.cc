#include "parallel/comm/last_resort.h"

#include <unistd.h>

#include <utility>

#include "parallel/comm/waits.h"
#include "runtime/base/error.h"

namespace moiety {

LastResort::LastResort(std::string rank) : rank_(std::move(rank)), thread_([this] { watch(); }) {}

LastResort::~LastResort() {
  {
    const std::lock_guard lock(mutex_);
    closing_ = true;
  }
  closed_.notify_one();
  thread_.join();
}

void LastResort::watch() {
  // The watchdog spends five turns on each of two speakers at most, and one on its own roll call.
  constexpr int kTurns = 12;
  WaitTimer timer;
  std::unique_lock lock(mutex_);
  while (!closed_.wait_for(lock, std::chrono::milliseconds(200), [&] { return closing_; })) {
    const std::optional<Wait> wait = WatchedWait::worst();
    const double waited_s = timer.seconds_in(wait);
    if (!wait) continue;
    if (waited_s < (wait->fault.empty() ? wait->timeout_s : 0) + kTurns * wait->turn_s()) continue;
    const std::string line =
        concat("moiety: ", wait->complaint(), ": ", rank_,
               " cannot ask the others why, since MPI hangs too", kLostRankOrLink, "\n");
    // Not through std::cerr, whose lock a stuck thread may hold.
    [[maybe_unused]] const ssize_t written = write(STDERR_FILENO, line.data(), line.size());
    _exit(1);
  }
}

}  // namespace moiety
