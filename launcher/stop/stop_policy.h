// When to save, and when to stop before the last step.
#pragma once

#include <optional>

#include "launcher/checkpoint/saver.h"

namespace moiety {

// The most urgent first.
enum class StopReason : uint8_t { kSignal, kTimeLimit, kSlurmEnd, kSave, kInterimSave, kNone };

inline bool stops(StopReason reason) { return reason < StopReason::kSave; }
const char* cause_of_stop(StopReason reason);

class StopPolicy {
 public:
  StopPolicy(const config::Run& run, const World& world);

  // The most urgent of all ranks' reasons. All ranks call this together, once for each step.
  StopReason after_step(const Saver& saver);
  // Restarts the clock of `checkpoint.every_s`. An interim checkpoint does not.
  void saved() { saved_s_ = now_s(); }

 private:
  static double now_s();
  StopReason own_reason(const Saver& saver) const;

  const config::Run& run_;
  const World& world_;
  // All times are seconds since the job's start.
  std::optional<double> slurm_end_s_;
  double step_ended_s_ = now_s();
  double saved_s_ = now_s();
  double longest_step_s_ = 0;
};

}  // namespace moiety
