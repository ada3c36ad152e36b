// What a model costs, worked out from its architecture alone.
#pragma once

#include "model/config/architecture.h"
#include "model/media/cost.h"
#include "parallel/experts/expert_group.h"

namespace moiety {

// The weights of one expert in one layer.
inline int64_t expert_size(const config::Model& model) {
  return 3 * int64_t{model.width()} * model.experts().width();
}

// On average, how many of `groups` equal groups of experts a token's choices fall into.
double groups_reached(const config::Model& model, int64_t groups);

// The ranks that share the experts.
struct Neighbourhood {
  int64_t peers = 1;
  int64_t hosts = 1;
  int64_t senders = 0;  // the most that send to one relay; 0 if tokens are not relayed
};

// One micro-batch on one rank.
struct PassShape {
  DType precision;
  Tiling tiling;
  int workers;
  // Whether the library's attention takes the decoder's, the encoders' and the gated fusion's.
  std::function<bool(const Heads* unless_decoders)> is_fused;
  bool repeatable;

  int64_t sequences;
  int64_t length;
  ItemCounts items;
  bool packed;                // whether a sequence holds documents that attend separately
  bool keeps_expert_outputs;  // for the diversity loss
  bool with_backward;
  bool holds_first_gradients;  // see Tape::hold_earlier_weight_gradients
  ExecutionOptions options;

  Neighbourhood set;
  double load;  // the rank's expert rows, over those of its own tokens' choices
  // Whether to take the routing that needs most at that load, or one that is random.
  bool worst_routing;
};

// The peak of the pass's tensors. It is an upper bound, and the ops must keep it one.
double pass_bytes(const config::Model& model, const PassShape& pass);

}  // namespace moiety
