#pragma once

#include "launcher/train/event_log.h"
#include "launcher/train/step_log.h"
#include "launcher/train/step_report.h"

namespace moiety {

// metrics.jsonl, and the same figures for TensorBoard in a folder beside it.
class MetricsLog {
 public:
  MetricsLog(const std::filesystem::path& path, int64_t last_step)
      : lines_(path, last_step), events_(path.parent_path() / "tensorboard", last_step) {}

  void append(const StepReport& report) {
    const std::string line = to_json_line(report);
    lines_.append(line);
    events_.append(report.step, line);
  }

 private:
  StepLog lines_;
  EventLog events_;
};

}  // namespace moiety
