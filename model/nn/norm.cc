#include "model/nn/norm.h"

#include "runtime/ops/elementwise.h"
#include "runtime/ops/linear.h"

namespace moiety {

Norm::Norm(const NormSpec& spec, const std::string& name, const Scope& scope)
    : epsilon_(static_cast<float>(spec.epsilon)),
      weight_(&scope.norm(name, spec.width, spec.zero_centered)) {
  if (spec.has_bias) bias_ = &scope.zeros(name + "_bias", spec.width);
  if (spec.modality_offsets)
    offsets_ = &scope.zeroed().matrix(name + "_offsets", spec.width, kModalities);
}

Var Norm::forward(Tape& tape, const Pass& pass, ops::Residual& residual) const {
  Var normed = ops::add_and_norm(tape, residual, *weight_, epsilon_, bias_);
  if (offsets_ == nullptr) return normed;
  return ops::add(tape, normed, ops::linear(tape, Var(pass.modality_one_hot, false), *offsets_));
}

}  // namespace moiety
