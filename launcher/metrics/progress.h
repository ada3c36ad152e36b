#pragma once

#include "launcher/metrics/step_report.h"
#include "runtime/base/stopwatch.h"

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
  int64_t last_step_;
  bool speaks_;
  bool live_;
  bool line_open_ = false;
  int64_t steps_seen_ = 0;
  Stopwatch since_start_;
  Stopwatch since_shown_;
};

}  // namespace moiety
