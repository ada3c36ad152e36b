#pragma once

#include "model/config/media.pb.h"
#include "model/nn/linear.h"
#include "model/nn/module.h"
#include "runtime/ops/experts.h"

namespace moiety {

inline constexpr ops::Activation kGelu{{.gelu = 1, .mish = 0, .swish = 0, .beta = 1}};

struct MlpSpec {
  using Built = class Mlp;

  int64_t width, inner_width;
  config::Activation activation = config::SILU;
  bool gated = true;  // down(activation(gate x) · up x), or else down(activation(up x))
  Bias bias = Bias::kNone;
  int64_t modalities = kModalities;          // that a learned mixture of activations tells apart
  float swiglu_limit = 0, swiglu_alpha = 0;  // for CLAMPED_SWIGLU

  bool operator==(const MlpSpec&) const = default;
};

// A dense layer, the shared experts or, in a scope of experts, the weights of the routed ones.
class Mlp final : public Module {
 public:
  Mlp(const MlpSpec& spec, const Scope& scope);

  AsyncVar forward(Tape& tape, const Pass& pass, const Var& x) const override;
  Cost cost(const Workload& work) const override;

  const Linear& up() const { return up_; }
  ops::ExpertWeights as_experts() const {
    return {&up_.weight, &down_.weight, up_.bias, down_.bias, activation_, spec_.gated};
  }

 private:
  MlpSpec spec_;
  Linear up_;  // the gate's rows come first
  ops::Activation activation_;
  Linear down_;
};

}  // namespace moiety
