#pragma once

#include <chrono>

#include "launcher/metrics/step_report.h"

namespace moiety {

// On a terminal, one line that is rewritten. Otherwise, plain lines now and then.
class Progress {
 public:
  // It prints only if `speaks`.
  Progress(int64_t last_step, bool speaks);
  ~Progress();
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;

  void show(const StepReport& report);
  // A line that stays.
  void say(const std::string& line);

 private:
  using Clock = std::chrono::steady_clock;

  int64_t last_step_;
  bool speaks_;
  bool live_;
  bool line_open_ = false;
  int64_t steps_seen_ = 0;
  Clock::time_point start_ = Clock::now();
  Clock::time_point shown_;
};

}  // namespace moiety
