#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <thread>

#include "parallel/comm/waits.h"

namespace moiety {

// Follows a stream's exchanges, and shows the watchdog the one that has begun and not ended.
// Asking CUDA how far a stream has got can block behind a hung exchange, so a thread of its own
// asks, and a question that gets no answer counts as waiting too.
class ExchangeWatch {
 public:
  // Says whether the stream has passed a point, or throws why it never will.
  using Mark = std::function<bool()>;

  ExchangeWatch() = default;
  ~ExchangeWatch() { stop(); }
  ExchangeWatch(const ExchangeWatch&) = delete;
  ExchangeWatch& operator=(const ExchangeWatch&) = delete;

  // In the stream's order.
  void add(const char* name, double timeout_s, Mark began, Mark ended);
  // No mark is asked after this returns.
  void stop();

 private:
  struct Posted {
    Wait wait;
    Mark began, ended;
    bool seen_running = false;
  };

  void follow();
  // Moves what has been added to `unfinished`, after a pause. False once stopped.
  bool take_added(std::deque<Posted>& unfinished);
  bool has_ended(Posted& exchange);

  WatchedWait watched_;
  std::mutex mutex_;  // never held while a mark is asked or destroyed
  std::condition_variable stopped_;
  std::deque<Posted> added_;
  bool stopping_ = false;
  std::thread thread_;  // started by the first exchange
};

}  // namespace moiety
