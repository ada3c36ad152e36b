#pragma once

#include "runtime/autograd/tape.h"

namespace moiety::ops {

Var add(Tape& tape, const Var& a, const Var& b);

Var cast(Tape& tape, const Var& x, DType dtype);

// [rows, 2 · width] to [rows, width]: SiLU of the first half, times the second.
Var swiglu(Tape& tape, const Var& x);

// Each row times the sigmoid of its one logit.
Var gate_rows(Tape& tape, const Var& x, const Var& logits);

}  // namespace moiety::ops
