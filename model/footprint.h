// What a model costs, worked out from its architecture alone.
#pragma once

#include "model/architecture.h"
#include "runtime/core/dtype.h"

namespace moiety {

struct ActivationUse {
  DType precision;
  bool keeps_expert_outputs;  // for the diversity loss
  int peers;                  // ranks in a set
};

// The peak of a training pass, with the load spread evenly over the ranks.
int64_t activation_bytes_per_token(const config::Model& model, const ActivationUse& use);

}  // namespace moiety
