#include "model/moe_layer.h"

namespace moiety {
namespace {

ops::ExpertWeights declare_experts(const config::Model& model, const ExpertGroup& group,
                                   const Declarer& declare) {
  const int64_t inner_width = model.experts().width();
  Parameter& up = declare.matrix("up", 2 * inner_width, model.width());
  Parameter& down = declare.matrix("down", model.width(), inner_width);
  up.experts = down.experts = group.local_experts();
  return {&up, &down};
}

}  // namespace

MoeLayer::MoeLayer(const config::Model& model, int index, const ExpertGroup& group,
                   const Declarer& declare)
    : group_(group),
      router_(model, index, declare.within("router")),
      experts_(declare_experts(model, group, declare.within("experts"))) {
  const Declarer shared = declare.within("shared");
  if (model.experts().shared_width() > 0) {
    shared_.emplace(model.width(), model.experts().shared_width(), shared);
  }
  if (model.experts().shared_gate()) shared_gate_ = &shared.matrix("gate", 1, model.width());
}

Var MoeLayer::forward(const Pass& pass, const Var& x) const {
  const Router::Choices choices = router_.forward(pass, x);
  // The diversity loss compares a token's experts, so their outputs must come back unsummed.
  const bool compares = pass.objective != nullptr && pass.objective->diversity.weight != 0 &&
                        choices.experts.width() > 1;
  Dispatch dispatch(pass.tape, group_, x, choices.experts, compares ? Var() : choices.gates);
  const Var shared = shared_output(pass.tape, x);
  dispatch.run_experts(experts_);
  const Var routed =
      compares ? ops::mix_with_diversity(pass.tape, dispatch.unmixed_outputs(), choices.gates,
                                         pass.sequences, pass.objective->diversity)
               : dispatch.mixed_outputs();
  return shared.defined() ? ops::add(pass.tape, routed, shared) : routed;
}

Var MoeLayer::shared_output(Tape& tape, const Var& x) const {
  if (!shared_) return {};
  const Var output = shared_->forward(tape, x);
  return shared_gate_ == nullptr
             ? output
             : ops::gate_rows(tape, output, ops::linear(tape, x, *shared_gate_));
}

}  // namespace moiety
