#include "model/block.h"

#include "runtime/autograd/recompute.h"

namespace moiety {
namespace {

std::variant<FeedForward, MoeLayer> feed_forward_of(const config::Model& model, int layer,
                                                    ExpertGroup& group, const Declarer& declare) {
  if (is_moe_layer(model, layer)) return MoeLayer(model, group, declare);
  return FeedForward(model.width(), model.dense().width(), declare.within("dense"));
}

// One tensor for each strand, which is all that a recomputed block has to keep.
std::vector<Var> residual_sums(Strands& strands) {
  std::vector<Var> sums;
  for (Strand& strand : strands) {
    const auto& [sum, branch] = strand.settled();
    sums.push_back(branch.defined() ? ops::add(strand.pass.tape, sum, branch) : sum);
  }
  return sums;
}

// The same weights, with totals that nobody reads.
RouterObjective uncounted(RouterObjective objective) {
  for (Tensor* total :
       {&objective.router.balance.total, &objective.router.importance.total,
        &objective.router.z.total, &objective.diversity.total, &objective.router_diversity.total,
        &objective.chosen, &objective.computed}) {
    *total = total->like();
  }
  return objective;
}

}  // namespace

ops::Residual& Strand::settled() {
  if (visit) residual.branch = visit->output();
  visit.reset();
  return residual;
}

Block::Block(const config::Model& model, int layer, ExpertGroup& group, const Declarer& declare)
    : epsilon_(static_cast<float>(model.norm_epsilon())),
      attention_norm_(declare.ones("attention_norm", model.width())),
      attention_(model, layer, declare.within("attention")),
      feed_forward_norm_(declare.ones("feed_forward_norm", model.width())),
      feed_forward_(feed_forward_of(model, layer, group, declare)) {}

void Block::forward(Strands& strands) const {
  std::vector<SavedRouting> routings(strands.size());
  forward(strands, routings);
}

void Block::forward(Strands& strands, std::vector<SavedRouting>& routings) const {
  for (size_t index = 0; index < strands.size(); ++index) {
    Strand& strand = strands[index];
    Tape& tape = strand.pass.tape;
    Var x = ops::add_and_norm(tape, strand.settled(), attention_norm_, epsilon_);
    strand.residual.branch = attention_.forward(strand.pass, x);
    x = ops::add_and_norm(tape, strand.residual, feed_forward_norm_, epsilon_);
    if (moe() != nullptr) {
      strand.visit.emplace(*moe(), strand.pass, x, routings[index]);
    } else {
      strand.residual.branch = std::get<FeedForward>(feed_forward_).forward(tape, x);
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
    const RouterObjective objective = again ? uncounted(*given) : *given;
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
