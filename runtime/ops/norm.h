#pragma once

#include "runtime/autograd/tape.h"

namespace moiety::ops {

// The residual stream, with a sublayer's output that has not been added to it yet.
struct Residual {
  Var sum;
  Var branch = {};  // may be undefined
};

// Adds the branch to `residual` and returns the RMSNorm of the new sum, in one pass.
Var add_and_norm(Tape& tape, Residual& residual, const Parameter& weight, float epsilon);

}  // namespace moiety::ops
