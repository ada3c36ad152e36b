// A model's parameters, worked out from its resolved architecture alone.
#pragma once

#include <map>
#include <string>

#include "model/config/architecture.pb.h"
#include "runtime/core/tensor.h"

namespace moiety {

// The trained parameters by name, but for the routed experts.
std::map<std::string, Shape> replicated_parameters(const config::Model& model);

struct ParameterCounts {
  int64_t total = 0;
  int64_t active = 0;  // for one token: the total less the experts that it does not choose
  int64_t active_in_matrices =
      0;  // that each token passes, so not those for media or for pooled states
};

// The trained parameters. Tied embeddings count once.
ParameterCounts count_parameters(const config::Model& model);

}  // namespace moiety
