#include "launcher/stop/stop_policy.h"

#include <ctime>

#include "absl/strings/numbers.h"
#include "launcher/stop/stop_signals.h"
#include "runtime/base/stopwatch.h"

namespace moiety {
namespace {

const Stopwatch since_job_start;

}  // namespace

const char* cause_of_stop(StopReason reason) {
  if (reason == StopReason::kSignal) return "a signal asked for it";
  return reason == StopReason::kTimeLimit ? "train.time_limit_s is near"
                                          : "the Slurm job is about to end";
}

StopPolicy::StopPolicy(const config::Run& run, const World& world) : run_(run), world_(world) {
  int64_t end = 0;
  const char* text = std::getenv("SLURM_JOB_END_TIME");
  if (text == nullptr || !absl::SimpleAtoi(text, &end)) return;
  const double end_s = now_s() + std::difftime(end, std::time(nullptr)) - 1;  // whole seconds
  // An end before the start is stale: the job has been given more time since.
  if (end_s > -1) slurm_end_s_ = end_s;
}

double StopPolicy::now_s() { return since_job_start.seconds(); }

StopReason StopPolicy::after_step(const Saver& saver) {
  const double previous_s = std::exchange(step_ended_s_, now_s());
  longest_step_s_ = std::max(longest_step_s_, step_ended_s_ - previous_s);
  return static_cast<StopReason>(
      world_.minimum(static_cast<int64_t>(own_reason(saver)), "the vote on stopping"));
}

StopReason StopPolicy::own_reason(const Saver& saver) const {
  const config::Train& train = run_.train();
  const auto is_near = [&](double end_s) {
    const double margin_s =
        train.has_time_margin_s() ? train.time_margin_s() : std::min(end_s / 10, 120.0);
    // One save may be under way when the last one is due.
    return step_ended_s_ + longest_step_s_ + 2 * saver.longest_save_s() + margin_s >= end_s;
  };
  if (stop_is_signalled()) return StopReason::kSignal;
  if (train.has_time_limit_s() && is_near(train.time_limit_s())) return StopReason::kTimeLimit;
  if (slurm_end_s_ && is_near(*slurm_end_s_)) return StopReason::kSlurmEnd;
  const double every_s = run_.checkpoint().every_s();
  if (every_s > 0 && step_ended_s_ - saved_s_ >= every_s) return StopReason::kSave;
  return saver.is_interim_due() ? StopReason::kInterimSave : StopReason::kNone;
}

}  // namespace moiety
