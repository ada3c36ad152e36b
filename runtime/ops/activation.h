#pragma once

#include "runtime/autograd/tape.h"
#include "runtime/kernels/activation.h"

namespace moiety::ops {

// A blend of GELU, Mish and Swish. What is learned replaces its part of `fixed`.
struct Activation {
  kernels::ActivationMix fixed = {.gelu = 0, .mish = 0, .swish = 1, .beta = 1};
  const Parameter* beta = nullptr;
  const Parameter* logits = nullptr;  // of the shares: three for each kind of row, or each expert

  bool is_silu() const {
    return beta == nullptr && logits == nullptr && fixed.swish == 1 && fixed.beta == 1 &&
           fixed.limit == kernels::kInfinity && fixed.offset == 0 && fixed.cubic == 0;
  }
  // With no rows yet. `width` is the result's.
  kernels::Activate kernel(int64_t width, bool gated) const {
    return {.in = {},
            .out = {},
            .width = width,
            .gated = gated,
            .fixed = fixed,
            .beta = fp32_values(beta),
            .logits = fp32_values(logits),
            .kinds = nullptr};
  }
};

// If `gated`, [rows, 2 · width] to [rows, width]: the curve of the first half, times the second.
// `kinds` is int32, or undefined if all rows are of the first kind.
Var activate(Tape& tape, const Var& x, const Activation& activation, bool gated,
             const Tensor& kinds = {});

}  // namespace moiety::ops
