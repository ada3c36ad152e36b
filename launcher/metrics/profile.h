#pragma once

#include <filesystem>
#include <optional>

#include "launcher/config/profile.pb.h"
#include "launcher/metrics/step_report.h"
#include "runtime/core/timeline.h"

namespace moiety {

// Does what `profile { ... }` asks for, and nothing without it. All ranks make each call.
class Profiler {
 public:
  Profiler(const config::Profile& settings, int64_t last_step, const World& world, Device& device)
      : settings_(settings), last_step_(last_step), world_(world), device_(device) {}

  void begin_step(int64_t step);
  // Adds the counters to the report, and returns whether that was the last step to record.
  bool end_step(StepReport& report);
  void write_files(const std::filesystem::path& run_folder);

 private:
  config::Profile settings_;
  int64_t last_step_;
  const World& world_;
  Device& device_;
  std::optional<Range> recorded_;  // set at the first step that this process takes
  Counters before_;
  std::optional<Timeline> timeline_;
  std::vector<TimedInterval> intervals_;
};

}  // namespace moiety
