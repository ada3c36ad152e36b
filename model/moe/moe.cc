#include "model/moe/moe.h"

namespace moiety {

MoeLayer::MoeLayer(const config::Model& model, ExpertGroup& group, const Declarer& declare)
    : group_(group), router_(model, group.layers(), declare.within("router")) {
  const Declarer experts = declare.within("experts");
  Parameter& up = experts.matrix("up", 2 * int64_t{model.experts().width()}, model.width());
  index_ = group.add_layer(up, experts.matrix("down", model.width(), model.experts().width()));
  const Declarer shared = declare.within("shared");
  if (model.experts().shared_width() > 0) {
    shared_.emplace(model, model.experts().shared_width(), shared);
  }
  if (model.experts().shared_gate()) shared_gate_ = &shared.matrix("gate", 1, model.width());
}

MoeLayer::Visit::Visit(const MoeLayer& layer, const Pass& pass, const Var& x, SavedRouting& saved)
    : pass_(pass) {
  const Router::Choices choices = layer.router_.forward(pass, x);
  const bool again = saved.choices.defined();
  if (!again) saved.choices = choices.experts;
  gates_ = choices.gates;
  if (pass.objective != nullptr) diversity_ = pass.objective->diversity;
  if (pass.observer != nullptr) diversity_ = pass.observer->similarity(layer.index_);
  // The diversity loss compares a token's experts, so their outputs must come back unsummed.
  compares_outputs_ = diversity_.weight != 0 && choices.experts.width() > 1;
  dispatch_.emplace(pass.tape, layer.group_, layer.index_, x, compares_outputs_ ? Var() : gates_,
                    saved);
  if (pass.objective != nullptr && !again && saved.plan) {
    layer.group_.add_slot_rows(layer.index_, saved.plan->slot_rows);
  }
  shared_ = layer.shared_output(pass, x);
}

Var MoeLayer::Visit::output() {
  const Var routed = compares_outputs_
                         ? ops::mix_with_diversity(pass_.tape, dispatch_->unmixed_outputs(), gates_,
                                                   pass_.sequences, diversity_)
                         : dispatch_->mixed_outputs();
  return shared_.defined() ? ops::add(pass_.tape, routed, shared_) : routed;
}

Var MoeLayer::forward(const Pass& pass, const Var& x) const {
  SavedRouting routing;
  Visit visit(*this, pass, x, routing);
  visit.run_experts();
  return visit.output();
}

Var MoeLayer::shared_output(const Pass& pass, const Var& x) const {
  if (!shared_) return {};
  const Var output = shared_->forward(pass, x);
  return shared_gate_ == nullptr
             ? output
             : ops::gate_rows(pass.tape, output, ops::linear(pass.tape, x, *shared_gate_));
}

}  // namespace moiety
