// How much of a model learns, worked out from its configuration alone.
#pragma once

#include <vector>

#include "launcher/config/config.pb.h"

namespace moiety {

struct Learning {
  double frozen_replicated = 0;  // weights that are not routed experts'
  double share_of_experts = 1;   // that learn
  int64_t frozen = 0;            // weights of both kinds
};

// One for each stage.
std::vector<Learning> learning_in_stages(const config::Run& run);

// In the stage that has most.
int64_t most_learning_parameters(const config::Run& run);

}  // namespace moiety
