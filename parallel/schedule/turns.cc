#include "parallel/schedule/turns.h"

#include <condition_variable>
#include <mutex>
#include <thread>

namespace moiety {
namespace {

class Turns {
 public:
  Turns(Device& device, const Taker& backward) : device_(device), backward_(backward) {}
  Turns(const Turns&) = delete;
  Turns& operator=(const Turns&) = delete;
  ~Turns() {
    if (!thread_.joinable()) return;
    end_one();
    thread_.join();
  }

  bool has_begun() const { return thread_.joinable(); }

  void yield() {
    std::unique_lock lock(mutex_);
    if (one_has_ended_) return;
    const int64_t own = ++turn_;
    if (!has_begun()) thread_ = std::thread([this] { run_backward(); });
    changed_.notify_one();
    changed_.wait(lock, [&] { return turn_ != own; });
  }

 private:
  void run_backward() {
    device_.bind_thread();
    backward_.run();
    end_one();
  }

  void end_one() {
    const std::lock_guard lock(mutex_);
    one_has_ended_ = true;
    ++turn_;
    changed_.notify_one();
  }

  Device& device_;
  const Taker& backward_;
  std::mutex mutex_;
  std::condition_variable changed_;
  int64_t turn_ = 0;
  bool one_has_ended_ = false;
  std::thread thread_;
};

}  // namespace

void take_turns(Device& device, const Taker& forward, const Taker& backward) {
  bool has_run = false;
  {
    Turns turns(device, backward);
    for (Tape* tape : {&forward.tape, &backward.tape}) tape->on_yield([&turns] { turns.yield(); });
    forward.run();
    has_run = turns.has_begun();
  }
  for (Tape* tape : {&forward.tape, &backward.tape}) tape->on_yield(nullptr);
  if (!has_run) backward.run();
}

}  // namespace moiety
