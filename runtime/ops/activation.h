#pragma once

#include "runtime/autograd/tape.h"
#include "runtime/kernels/activation.h"

namespace moiety::ops {

// A blend of GELU, Mish and Swish. What is learned replaces its part of `fixed`.
struct Activation {
  kernels::ActivationMix fixed;
  const Parameter* beta = nullptr;
  const Parameter* logits = nullptr;  // of the shares: three for each kind of row
};

// If `gated`, [rows, 2 · width] to [rows, width]: the curve of the first half, times the second.
// `kinds` is int32, or undefined if all rows are of the first kind.
Var activate(Tape& tape, const Var& x, const Activation& activation, bool gated,
             const Tensor& kinds = {});

}  // namespace moiety::ops
