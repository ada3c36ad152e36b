#pragma once

#include "runtime/autograd/tape.h"

namespace moiety::ops {

// The residual stream, with a sublayer's output that has not been added to it yet.
struct Residual {
  Var sum;
  Var branch = {};  // may be undefined
};

// What a norm with this weight multiplies by.
Tensor norm_scales(const Parameter& weight);

// Adds the branch to `residual` and returns the RMSNorm of the new sum, in one pass. With a bias,
// it is LayerNorm.
Var add_and_norm(Tape& tape, Residual& residual, const Parameter& weight, float epsilon,
                 const Parameter* bias = nullptr);

// Each `positions` rows are one item, whose columns are normalised in `groups` groups.
Var group_norm(Tape& tape, const Var& x, int64_t positions, int64_t groups, const Parameter& weight,
               const Parameter& bias, float epsilon);

// Each row divided by its length.
Var unit_length(Tape& tape, const Var& x);

}  // namespace moiety::ops
