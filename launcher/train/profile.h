#pragma once

#include <filesystem>
#include <optional>

#include "launcher/train/profile.pb.h"
#include "launcher/train/step_report.h"
#include "runtime/core/timeline.h"

namespace moiety {

// Does what `profile { ... }` asks for, and nothing without it. All ranks make each call together.
class Profiler {
 public:
  Profiler(const config::Profile& settings, const std::filesystem::path& output, int64_t last_step,
           const World& world, Device& device);

  void begin_step(int64_t step);
  // Adds the counters to the report. After the last recorded step, writes the files.
  void end_step(StepReport& report);

 private:
  void write_files() const;

  config::Profile settings_;
  std::filesystem::path folder_;
  int64_t last_step_;
  const World& world_;
  Device& device_;
  std::optional<Range> recorded_;  // set at the first step that this process takes
  Counters before_;
  std::optional<Timeline> timeline_;
  std::vector<TimedInterval> intervals_;
};

}  // namespace moiety
