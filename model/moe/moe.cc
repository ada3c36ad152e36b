#include "model/moe/moe.h"

#include "parallel/experts/dispatch.h"
#include "runtime/ops/identity_experts.h"

namespace moiety {

Moe::Moe(const MoeSpec& spec, const Scope& scope)
    : spec_(spec),
      router_(spec.router, spec.width, scope.within("router")),
      experts_(spec.expert,
               scope.within("experts").of_experts(spec.router.experts, router_.layer())) {
  if (spec.shared) shared_.emplace(*spec.shared, scope.within("shared"));
  if (spec.shared_gate) shared_gate_.emplace(scope.within("shared"), "gate", 1, spec.width);
  if (spec.latent) {
    to_latent_.emplace(scope, "latent.down", spec.expert.width, spec.width);
    from_latent_.emplace(scope, "latent.up", spec.width, spec.expert.width);
  }
  if (!spec.own_norms) return;
  const auto norm = [&](const char* name) { return Norm(*spec.own_norms, name, scope); };
  norms_ = {norm("router.input_scale"), norm("routed.input_norm"), norm("routed.result_norm"),
            norm("shared.input_norm"), norm("shared.result_norm")};
}

AsyncVar Moe::forward(Tape& tape, const Pass& pass, const Var& x) const {
  const Router::Choices choices =
      router_.forward(tape, pass,
                      norms_ ? ops::scale(tape, norms_->of_router.forward(tape, pass, x),
                                          1 / std::sqrt(real(spec_.width)))
                             : x);
  // The diversity loss compares a token's experts, so their outputs must come back unsummed.
  const LossTerm diversity = pass.hooks->diversity_term(router_.layer());
  const bool compares = diversity.weight != 0 && spec_.router.top_k > 1;
  const Var input = routed_input(tape, pass, x);
  const Var passed = spec_.router.identity > 0 ? input : Var();
  const auto dispatch =
      std::make_shared<Dispatch>(tape, *pass.experts, experts_.as_experts(), input, choices.experts,
                                 compares ? Var() : choices.gates, pass.is_half);
  const Var shared = shared_output(tape, pass, x);

  AsyncVar output;
  output.progress = [dispatch] { dispatch->run_experts(); };
  output.wait = [=, this, layer = router_.layer(), &tape, &pass] {
    Var mixed = compares ? ops::mix_with_diversity(tape, dispatch->unmixed_outputs(), choices.gates,
                                                   pass.sequences, diversity)
                         : dispatch->mixed_outputs();
    pass.hooks->on_dispatch(tape, layer, dispatch->slot_rows());
    if (passed.defined())
      mixed = ops::add_identity_experts(tape, mixed, passed, choices.all, choices.gates,
                                        spec_.router.experts);
    const Var routed = routed_output(tape, pass, mixed);
    return shared.defined() ? ops::add(tape, routed, shared) : routed;
  };
  return output;
}

Var Moe::routed_input(Tape& tape, const Pass& pass, const Var& x) const {
  const Var normed = norms_ ? norms_->routed_input.forward(tape, pass, x) : x;
  return to_latent_ ? to_latent_->forward(tape, normed) : normed;
}

Var Moe::routed_output(Tape& tape, const Pass& pass, Var mixed) const {
  if (from_latent_) mixed = from_latent_->forward(tape, mixed);
  return norms_ ? norms_->routed_result.forward(tape, pass, mixed) : mixed;
}

Var Moe::shared_output(Tape& tape, const Pass& pass, const Var& x) const {
  if (!shared_) return {};
  const Var input = norms_ ? norms_->shared_input.forward(tape, pass, x) : x;
  Var output = shared_->forward(tape, pass, input).wait();
  if (norms_) output = norms_->shared_result.forward(tape, pass, output);
  return shared_gate_ ? ops::gate_rows(tape, output, shared_gate_->forward(tape, input)) : output;
}

}  // namespace moiety
