#pragma once

#include "runtime/autograd/tape.h"

namespace moiety::ops {

Var add(Tape& tape, const Var& a, const Var& b);

Var cast(Tape& tape, const Var& x, DType dtype);

// [rows, 2 · width] to [rows, width]: SiLU of the first half, times the second.
Var swiglu(Tape& tape, const Var& x);

// Each row times the sigmoid of its one logit.
Var gate_rows(Tape& tape, const Var& x, const Var& logits);

// x times a constant, or a parameter of one value.
Var scale(Tape& tape, const Var& x, double factor);
Var scale(Tape& tape, const Var& x, const Parameter& factor);

// Each column times its element of `scales`.
Var scale_columns(Tape& tape, const Var& x, const Parameter& scales);

// Zeroes about `rate` of the elements and scales up the rest. Which are zeroed depends on a row's
// key and on `site` alone.
Tensor dropout_keys(Device& device, const std::vector<uint64_t>& keys);
Var dropout(Tape& tape, const Var& x, double rate, const Tensor& keys, uint64_t site);

// Adds to the term each row's mean squared error times its weight. All three are fp32.
void squared_error(Tape& tape, const Var& guesses, const Tensor& targets, const Tensor& weights,
                   const LossTerm& term);

}  // namespace moiety::ops
