// What a pass adds its losses to.
#pragma once

#include "model/nn/hooks.h"
#include "runtime/ops/router_losses.h"

namespace moiety {

// What MoE layers add to the objective and to the step's statistics. A term whose weight is 0 may
// be skipped. Scales are for one sequence in one layer.
struct RouterObjective {
  ops::RouterLossTerms router;
  LossTerm diversity, router_diversity;
  Tensor chosen, computed;         // fp64 [MoE layers, experts]: the load before and after dropping
  ops::PooledBalance pooled = {};  // with a row for each MoE layer

  // The same weights, with totals that nobody reads, for ops that run a second time.
  RouterObjective uncounted() const {
    RouterObjective copy = *this;
    for (Tensor* total : {&copy.router.balance.total, &copy.router.importance.total,
                          &copy.router.z.total, &copy.diversity.total, &copy.router_diversity.total,
                          &copy.chosen, &copy.computed, &copy.pooled.counts, &copy.pooled.shares}) {
      if (total->defined()) *total = Tensor::zeros(total->device(), total->dtype(), total->shape());
    }
    return copy;
  }
};

// A task whose term has no total is not computed.
struct Objective {
  LossTerm language;          // for the sum over targets
  LossTerm classifier = {};   // for the sum over examples that have a label
  LossTerm action = {};       // for the sum, over examples that have one, of the mean squared error
  LossTerm contrastive = {};  // for the mean over the step's pairs
  const RouterObjective* routers = nullptr;  // only in training
  Observer* observer = nullptr;              // only for diagnostics
};

}  // namespace moiety
