#pragma once

#include <deque>
#include <variant>

#include "model/attention.h"
#include "model/moe_layer.h"
#include "runtime/ops/norm.h"

namespace moiety {

// Some sequences on their way through the blocks: a micro-batch, or half of one.
struct Strand {
  Pass pass;
  ops::Residual residual = {};
  // The last block's experts, whose outputs may still be on their way back.
  std::optional<MoeLayer::Visit> visit = {};

  // Waits for those outputs.
  ops::Residual& settled();
};
using Strands = std::deque<Strand>;

class Block {
 public:
  Block(const config::Model& model, int layer, ExpertGroup& group, const Declarer& declare);

  // The strands take turns, each until it has started a transfer. So one's tokens travel under the
  // other's attention or experts, going forward and backward.
  void forward(Strands& strands) const;
  // The same, but it keeps only its inputs and the routing, and runs again in backward.
  void forward_recomputed(Strands& strands) const;

  // Null in a dense block.
  const MoeLayer* moe() const { return std::get_if<MoeLayer>(&feed_forward_); }

 private:
  void forward(Strands& strands, std::vector<SavedRouting>& routings) const;

  float epsilon_;
  const Parameter& attention_norm_;
  SelfAttention attention_;
  const Parameter& feed_forward_norm_;
  std::variant<FeedForward, MoeLayer> feed_forward_;
};

}  // namespace moiety
