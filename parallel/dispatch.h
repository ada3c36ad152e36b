#pragma once

#include "parallel/expert_group.h"
#include "parallel/transfer.h"
#include "runtime/ops/diversity.h"
#include "runtime/ops/experts.h"

namespace moiety {

// One round trip of tokens to their experts, wherever those are. It has three stages, and work
// that the caller queues between them runs under the communication. Every rank of the set must go
// through all three, with or without tokens.
class Dispatch {
 public:
  // Starts sending. With `gates`, a token crosses once to each rank that has any of its experts
  // and comes back summed; without, each choice is a row of its own.
  Dispatch(Tape& tape, const ExpertGroup& group, const Var& x, const Tensor& choices,
           const Var& gates);

  // For each chunk: waits for it, runs the local experts and starts sending the results back.
  void run_experts(const ops::ExpertWeights& weights);

  // The last stage: the first if there were gates, the second if not.
  Var mixed_outputs();
  ops::UnmixedOutputs unmixed_outputs();

 private:
  // Rows for this rank's experts.
  struct Work {
    Var x, gates;
    Tensor slots;
  };

  bool alone() const { return group_.peers().size() == 1; }
  std::vector<Transfer::Route> routes(size_t chunk, bool returning) const;
  void run_alone(const ops::ExpertWeights& weights);
  void wait_for_returns();

  Tape& tape_;
  const ExpertGroup& group_;
  RoutePlan plan_;
  std::vector<Work> work_;
  std::vector<Transfer> arrivals_;
  std::vector<Transfer> returns_;
  Var results_;
};

}  // namespace moiety
