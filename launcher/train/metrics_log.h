#pragma once

#include "launcher/train/step_report.h"
#include "runtime/io/file.h"

namespace moiety {

// metrics.jsonl, with each step once.
class MetricsLog {
 public:
  // Drops whatever follows the line of `last_step`: steps to be taken again, and half a line.
  MetricsLog(const std::filesystem::path& path, int64_t last_step);

  void append(const StepReport& report) { file_.append(to_json_line(report)); }

 private:
  OutputFile file_;
};

}  // namespace moiety
