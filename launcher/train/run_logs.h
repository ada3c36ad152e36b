#pragma once

#include "launcher/config/run_folder.h"
#include "launcher/metrics/event_log.h"
#include "launcher/metrics/step_log.h"

namespace moiety {

// metrics.jsonl, the same figures for TensorBoard, and diagnostics.jsonl.
class RunLogs {
 public:
  // Drops what follows `last_step`. It is 0 unless the job resumes.
  RunLogs(const RunFolder& folder, const config::Run& run, int64_t last_step);

  // The last step that the metrics had when they were opened.
  int64_t last_step_found() const { return metrics_.last_step_found(); }

  // Each is a line of JSON. `diagnostics` may be empty.
  void append(int64_t step, const std::string& metrics, const std::string& diagnostics);

 private:
  StepLog metrics_;
  EventLog events_;
  std::unique_ptr<StepLog> diagnostics_;
};

}  // namespace moiety
