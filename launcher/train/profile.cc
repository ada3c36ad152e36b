#include "launcher/train/profile.h"

#include <algorithm>
#include <iostream>

#include "runtime/core/trace.h"
#include "runtime/io/file.h"

namespace moiety {

Profiler::Profiler(const config::Profile& settings, const std::filesystem::path& output,
                   int64_t last_step, const World& world, Device& device)
    : settings_(settings),
      folder_(output / "profile"),
      last_step_(last_step),
      world_(world),
      device_(device) {}

void Profiler::begin_step(int64_t step) {
  if (settings_.steps() == 0) return;
  if (!recorded_) {
    const int64_t end = smaller(step + settings_.skip() + settings_.steps(), last_step_ + 1);
    recorded_ = Range{larger(step, end - settings_.steps()), end};
  }
  if (step == recorded_->begin) timeline_.emplace(device_);
  before_ = device_.counters();
}

void Profiler::end_step(StepReport& report) {
  if (settings_.steps() == 0) return;
  const Counters counted = device_.counters() - before_;
  report.extras.emplace_back("launches", counted.launches);
  report.extras.emplace_back("host_waits", counted.host_waits);
  report.extras.emplace_back("system_allocations", counted.system_allocations);
  if (!timeline_) return;
  std::ranges::move(timeline_->take(), std::back_inserter(intervals_));
  if (report.step + 1 < recorded_->end) return;
  timeline_.reset();
  world_.together("writing the profile", [&] { write_files(); });
  intervals_ = {};
}

void Profiler::write_files() const {
  std::filesystem::create_directories(folder_);
  const auto write = [&](const char* extension, const std::string& text) {
    const std::filesystem::path path = folder_ / concat("rank-", world_.rank(), extension);
    std::filesystem::remove(path);
    OutputFile(path, OutputFile::Mode::kCreateNew).append(text);
  };
  const std::string steps = concat("steps ", recorded_->begin, " to ", recorded_->end - 1);
  write(".json", chrome_trace(intervals_, world_.rank()));
  write(".txt",
        concat("Compute, ", steps, "\n", time_table(time_by_name(intervals_, Lane::kCompute)),
               "\nCommunication\n", time_table(time_by_name(intervals_, Lane::kCommunication))));
  if (world_.leads()) {
    std::cout << "profiled " << steps << " in " << folder_.string() << std::endl;
  }
}

}  // namespace moiety
