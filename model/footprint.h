// What a model costs, worked out from its architecture alone.
#pragma once

#include "model/architecture.h"
#include "parallel/expert_group.h"

namespace moiety {

// The weights of one expert in one layer.
inline int64_t expert_size(const config::Model& model) {
  return 3 * int64_t{model.width()} * model.experts().width();
}

// On average, how many of `groups` equal groups of experts a token's choices fall into.
double groups_reached(const config::Model& model, int64_t groups);

struct ActivationUse {
  DType precision;
  bool keeps_expert_outputs;  // for the diversity loss
  int64_t peers;              // ranks in a set
  Tactics tactics;
  int64_t length;  // of a sample, over whose tokens the cost of its media is spread
};

// Bytes for each token of a training pass, with the load spread evenly over the ranks.
struct ActivationBytes {
  double kept = 0;        // until backward
  double passing = 0;     // at the peak of one layer, on top of that
  double at_experts = 0;  // the part of both that grows with a rank's share of the load
};

ActivationBytes activation_bytes(const config::Model& model, const ActivationUse& use);

}  // namespace moiety
