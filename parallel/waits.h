// What this process is waiting for from other ranks, kept where the watchdog can see it.
#pragma once

#include <chrono>
#include <functional>
#include <optional>

namespace moiety {

struct Wait {
  const char* what;  // the collective
  double timeout_s;
  std::chrono::steady_clock::time_point since = std::chrono::steady_clock::now();
};

// While this lives, the watchdog knows of a wait.
class WatchedWait {
 public:
  // The watchdog's thread calls it, and reports what it throws.
  using Probe = std::function<std::optional<Wait>()>;

  explicit WatchedWait(Probe probe);
  // A wait that starts now.
  WatchedWait(const char* what, double timeout_s)
      : WatchedWait([wait = Wait{what, timeout_s}] { return wait; }) {}
  ~WatchedWait();
  WatchedWait(const WatchedWait&) = delete;
  WatchedWait& operator=(const WatchedWait&) = delete;

  static std::optional<Wait> longest();

 private:
  Probe probe_;
};

}  // namespace moiety
