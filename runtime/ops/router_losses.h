#pragma once

#include "runtime/ops/route.h"

namespace moiety::ops {

struct RouterLossTerms {
  LossTerm balance, importance, z;
};

// For a balance loss over more than a sequence, which is linear in the tokens' shares. Forward adds
// to the fp64 sums, and the caller fills in the gradient before backward. Each has a value for each
// expert. All are undefined if there is no such loss.
struct PooledBalance {
  Tensor counts;    // of the unbiased choices
  Tensor shares;    // the tokens' scores, scaled to sum 1
  Tensor gradient;  // fp32, for each token's share

  PooledBalance slice(Range rows) const {
    if (!counts.defined()) return {};
    return {counts.slice(rows), shares.slice(rows), gradient.slice(rows)};
  }
};

// Each loss is computed for each sequence, and summed over the sequences.
void router_losses(Tape& tape, const Routing& routing, const Sequences& sequences,
                   const RouterLossTerms& terms, const PooledBalance& pooled = {});

}  // namespace moiety::ops
