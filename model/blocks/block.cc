#include "model/blocks/block.h"

#include "model/config/media_shape.h"
#include "runtime/autograd/recompute.h"

namespace moiety {
namespace {

std::variant<FeedForward, MoeLayer> feed_forward_of(const config::Model& model, int layer,
                                                    ExpertGroup& group, const Declarer& declare) {
  if (is_moe_layer(model, layer)) return MoeLayer(model, group, declare);
  return FeedForward(model, model.dense().width(), declare.within("dense"));
}

// One tensor for each strand, which is all that a recomputed block has to keep.
std::vector<Var> residual_sums(Strands& strands) {
  std::vector<Var> sums;
  for (Strand& strand : strands) sums.push_back(total_of(strand.pass.tape, strand.settled()));
  return sums;
}

std::optional<GatedCrossAttention> cross_attention_of(const config::Model& model, int layer,
                                                      const Declarer& declare) {
  if (!has_gated_fusion(model) || layer % model.cross_attention().every() != 0) return std::nullopt;
  return GatedCrossAttention(model, layer, declare.within("cross_attention"));
}

}  // namespace

ops::Residual& Strand::settled() {
  if (visit) junction->leave(pass, residual, visit->output());
  visit.reset();
  return residual;
}

BlockFront::BlockFront(const config::Model& model, int layer, const Declarer& declare)
    : cross_attention(cross_attention_of(model, layer, declare)),
      attention_junction(model, "attention", 2 * layer, declare),
      attention(model, layer, declare.within("attention")),
      feed_forward_junction(model, "feed_forward", 2 * layer + 1, declare) {}

Var BlockFront::forward(const Pass& pass, ops::Residual& residual) const {
  if (cross_attention) cross_attention->forward(pass, residual);
  const Var x = attention_junction.enter(pass, residual);
  attention_junction.leave(pass, residual, attention.forward(pass, x));
  return feed_forward_junction.enter(pass, residual);
}

Block::Block(const config::Model& model, int layer, ExpertGroup& group, const Declarer& declare)
    : front_(model, layer, declare), feed_forward_(feed_forward_of(model, layer, group, declare)) {}

void Block::forward(Strands& strands) const {
  std::vector<SavedRouting> routings(strands.size());
  forward(strands, routings);
}

void Block::forward(Strands& strands, std::vector<SavedRouting>& routings) const {
  for (size_t index = 0; index < strands.size(); ++index) {
    Strand& strand = strands[index];
    Tape& tape = strand.pass.tape;
    const Var x = front_.forward(strand.pass, strand.settled());
    if (moe() != nullptr) {
      strand.visit.emplace(*moe(), strand.pass, x, routings[index]);
      strand.junction = &front_.feed_forward_junction;
    } else {
      front_.feed_forward_junction.leave(
          strand.pass, strand.residual,
          std::get<FeedForward>(feed_forward_).forward(strand.pass, x));
      tape.record([&tape] { tape.run_deferred(); });  // no transfer here would call for it
    }
  }
  for (Strand& strand : strands) {
    if (strand.visit) strand.visit->run_experts();
  }
}

void Block::forward_recomputed(Strands& strands) const {
  std::vector<Pass> passes;
  for (const Strand& strand : strands) passes.push_back(strand.pass);
  const auto routings = std::make_shared<std::vector<SavedRouting>>(strands.size());
  const Section section = [this, passes, routings](Tape& tape, const std::vector<Var>& inputs,
                                                   bool again) {
    const RouterObjective* given = passes.front().objective;
    const RouterObjective objective = again ? given->uncounted() : *given;
    Strands inner;
    for (size_t index = 0; index < passes.size(); ++index) {
      inner.emplace_back(passes[index].on(tape, &objective), ops::Residual{inputs[index]});
    }
    forward(inner, *routings);
    return residual_sums(inner);
  };
  const std::vector<Var> sums = recomputed(passes.front().tape, residual_sums(strands), section);
  for (size_t index = 0; index < sums.size(); ++index) strands[index].residual = {sums[index]};
}

}  // namespace moiety
