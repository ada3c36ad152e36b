#pragma once

#include <deque>
#include <variant>

#include "model/mixers/cross_attention.h"
#include "model/mixers/self_attention.h"
#include "model/moe/moe.h"

namespace moiety {

// Some sequences on their way through the blocks: a micro-batch, or half of one.
struct Strand {
  Pass pass;
  ops::Residual residual = {};
  // The last block's experts, whose outputs may still be on their way back, and where they join.
  std::optional<MoeLayer::Visit> visit = {};
  const Junction* junction = nullptr;

  // Waits for those outputs.
  ops::Residual& settled();
};
using Strands = std::deque<Strand>;

// A block but for its feed-forward network, which alone needs to know the ranks.
struct BlockFront {
  BlockFront(const config::Model& model, int layer, const Declarer& declare);

  // Returns the feed-forward network's input.
  Var forward(const Pass& pass, ops::Residual& residual) const;

  std::optional<GatedCrossAttention> cross_attention;
  Junction attention_junction;
  SelfAttention attention;
  Junction feed_forward_junction;
};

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

  BlockFront front_;
  std::variant<FeedForward, MoeLayer> feed_forward_;
};

}  // namespace moiety
