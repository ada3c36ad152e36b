#pragma once

#include "launcher/job/local_model.h"

namespace moiety {

// Weights and, for training, gradients and this rank's share of the optimizer's state.
int64_t state_bytes(const LocalModel& model, bool training);

// `train.micro_batch`, or else the most of a rank's share of the batch that fits in every rank's
// budget. Refuses a model whose state alone does not fit. All ranks call this together.
int64_t choose_micro_batch(const config::Run& run, const LocalModel& model, int64_t budget,
                           bool training);

}  // namespace moiety
