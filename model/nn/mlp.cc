#include "model/nn/mlp.h"

namespace moiety {
namespace {

ops::Activation declare_activation(const MlpSpec& spec, const Scope& scope) {
  const config::Activation kind = spec.activation;
  if (kind == config::GELU) return kGelu;
  if (kind == config::MISH) return {{.gelu = 0, .mish = 1, .swish = 0, .beta = 1}};
  if (kind == config::TANH_GELU)
    return {{.gelu = 0, .mish = 0, .swish = 1, .beta = 1.5957691F, .cubic = 0.044715F}};
  if (kind == config::RELU2)
    return {{.gelu = 0, .mish = 0, .swish = 0, .beta = 1, .squared_relu = true}};
  ops::Activation activation;
  if (kind == config::QUICK_GELU) activation.fixed.beta = 1.702F;
  if (kind == config::CLAMPED_SWIGLU) {
    activation.fixed.beta = spec.swiglu_alpha;
    activation.fixed.limit = spec.swiglu_limit;
    activation.fixed.offset = 1;
  }
  if (kind == config::SWISH || kind == config::MIXED) activation.beta = &scope.ones("beta", 1);
  if (kind == config::MIXED)
    activation.logits = &scope.zeros("mixture", spec.modalities * kernels::kActivations);
  return activation;
}

Linear declare_up(const MlpSpec& spec, const Scope& scope) {
  if (!spec.gated) return {scope, "up", spec.inner_width, spec.width, spec.bias};
  return Linear::fused(scope, "up", {{"gate", spec.inner_width}, {"up", spec.inner_width}},
                       spec.width, spec.bias);
}

}  // namespace

Mlp::Mlp(const MlpSpec& spec, const Scope& scope)
    : spec_(spec),
      up_(declare_up(spec, scope)),
      activation_(declare_activation(spec, scope)),
      down_(scope, "down", spec.width, spec.inner_width, spec.bias) {}

AsyncVar Mlp::forward(Tape& tape, const Pass& pass, const Var& x) const {
  const Var inner = up_.forward(tape, x);
  return down_.forward(tape, ops::activate(tape, inner, activation_, spec_.gated, pass.modalities));
}

Cost Mlp::cost(const Workload& work) const {
  const double tokens = work.tokens();
  const double projection = work.bytes(up_.weight.shape[0]);
  const double inner = projection + work.bytes(spec_.inner_width);
  const double row = work.bytes(spec_.width);
  // Traffic: the projection and the activation, each written and read in both passes.
  return {.flops = up_.flops(tokens) + down_.flops(tokens),
          .traffic = tokens * 8 * real(spec_.inner_width),
          .saved = work.if_backward(tokens * inner),
          .scratch = work.half_tokens() * (inner + 2 * row) + tokens * work.in_flight,
          .saved_if_deferred = tokens * (projection + 2 * row),
          .saved_for_inputs = tokens * projection};
}

}  // namespace moiety
