#pragma once

#include "parallel/experts/dispatch_combine.h"
#include "parallel/experts/expert_group.h"
#include "runtime/ops/diversity.h"

namespace moiety {

// What recomputation reuses, so that it takes the same way without trading counts again.
struct SavedRouting {
  Tensor choices;
  std::optional<RoutePlan> plan;
};

// Takes tokens to their experts in one layer, wherever those are, and back. It has three stages,
// and work that the caller queues between them runs under the communication. Every rank of the set
// must go through all three, with or without tokens.
class Dispatch {
 public:
  // Starts sending. With `gates`, a token crosses once to each rank that has any of its experts
  // and comes back summed; without, each choice is a row of its own. Fills in `routing.plan`.
  Dispatch(Tape& tape, ExpertGroup& group, int layer, const Var& x, const Var& gates,
           SavedRouting& routing);

  // For each chunk: waits for it, runs the local experts and starts sending the results back.
  void run_experts();

  // The last stage: the first if there were gates, the second if not.
  Var mixed_outputs();
  ops::UnmixedOutputs unmixed_outputs();

 private:
  void run_alone();
  void run_in_pieces();

  Tape& tape_;
  ExpertGroup& group_;
  int layer_;
  Var x_, gates_;
  Tensor choices_;
  int64_t pieces_ = 1;
  std::optional<DispatchCombine> trip_;
  ops::UnmixedOutputs outputs_;  // if there is no trip; mixed already if there are gates
};

}  // namespace moiety
