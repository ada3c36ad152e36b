#include "launcher/metrics/profile.h"

#include <algorithm>
#include <iostream>

#include "runtime/core/trace.h"
#include "runtime/io/file.h"

namespace moiety {

void Profiler::begin_step(int64_t step) {
  if (settings_.steps() == 0) return;
  if (!recorded_) {
    const int64_t end = smaller(step + settings_.skip() + settings_.steps(), last_step_ + 1);
    recorded_ = Range{larger(step, end - settings_.steps()), end};
  }
  if (step == recorded_->begin) timeline_.emplace(device_);
  before_ = device_.counters();
}

bool Profiler::end_step(StepReport& report) {
  if (settings_.steps() == 0) return false;
  const Counters counted = device_.counters() - before_;
  report.extras.emplace_back("launches", counted.launches);
  report.extras.emplace_back("host_waits", counted.host_waits);
  report.extras.emplace_back("system_allocations", counted.system_allocations);
  if (!timeline_) return false;
  std::ranges::move(timeline_->take(), std::back_inserter(intervals_));
  if (report.step + 1 < recorded_->end) return false;
  timeline_.reset();
  return true;
}

void Profiler::write_files(const std::filesystem::path& run_folder) {
  const std::filesystem::path folder = run_folder / "profile";
  const std::vector<TimedInterval> intervals = std::exchange(intervals_, {});
  make_folder(folder);
  const auto write = [&](const char* extension, const std::string& text) {
    const std::filesystem::path path = folder / concat("rank-", world_.rank(), extension);
    std::filesystem::remove(path);
    OutputFile(path, OutputFile::Mode::kCreateNew).append(text);
  };
  const std::string steps = concat("steps ", recorded_->begin, " to ", recorded_->end - 1);
  write(".json", chrome_trace(intervals, world_.rank()));
  write(
      ".txt",
      concat("Compute, ", steps, "\n", time_table(time_by_name(intervals, StreamRole::kCompute)),
             "\nCommunication\n", time_table(time_by_name(intervals, StreamRole::kCommunication))));
  if (world_.leads()) {
    std::cout << "profiled " << steps << " in " << folder.string() << std::endl;
  }
}

}  // namespace moiety
