// What the settings of DPO and distillation mean.
#pragma once

#include "launcher/config/config.pb.h"

namespace moiety {

// An empty `dpo {}` turns it on.
inline bool uses_dpo(const config::Run& run) {
  return run.loss().has_dpo() && (!run.loss().dpo().has_beta() || run.loss().dpo().beta() > 0);
}
// False until a `Teacher` has been opened, which only `train` and `plan` do.
inline bool has_teacher(const config::Run& run) {
  return run.loss().distill().has_teacher_settings();
}

// Refuses what does not go with either.
void resolve_preferences(config::Run& run);

// The part of a run that says what its model is, and not how it is trained or run.
config::Run model_settings(config::Run run);
// The teacher's model, to be run on this run's batches and ranks.
config::Run teacher_run(const config::Run& run);

}  // namespace moiety
