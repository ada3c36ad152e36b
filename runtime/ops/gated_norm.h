#pragma once

#include "runtime/autograd/tape.h"

namespace moiety::ops {

// As many columns of a Var as are needed, from `first` on. No other op may read those.
struct GateColumns {
  Var var;
  int64_t first = 0;
};

// RMSNorm in `groups` groups of columns, times the SiLU of the gates: before the norm if
// `gates_first`, and otherwise after. The weight is as wide as one group, or as all.
Var gated_norm(Tape& tape, const Var& x, const GateColumns& gates, const Parameter& weight,
               int64_t groups, float epsilon, bool gates_first);

// x times the sigmoid of the gates.
Var gate_elements(Tape& tape, const Var& x, const GateColumns& gates);

}  // namespace moiety::ops
