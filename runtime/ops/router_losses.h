#pragma once

#include "runtime/ops/route.h"

namespace moiety::ops {

struct RouterLossTerms {
  LossTerm balance, importance, z;
};

// Each loss is computed for each sequence, and summed over the sequences.
void router_losses(Tape& tape, const Routing& routing, const Sequences& sequences,
                   const RouterLossTerms& terms);

}  // namespace moiety::ops
