#pragma once

#include "parallel/experts/dispatch_combine.h"
#include "parallel/experts/expert_group.h"
#include "runtime/ops/diversity.h"
#include "runtime/ops/experts.h"

namespace moiety {

// The token dispatcher: takes one layer's tokens to their experts, wherever those are, and combines
// their outputs. Work that the caller queues between its three steps runs under an all-to-all.
// Every rank of the expert-parallel group makes one, with or without tokens.
class Dispatch {
 public:
  // Starts the dispatch of x, [tokens, width], by int32 `choices`, [tokens, k]. With `gates`, a
  // token crosses once to each rank that has any of its experts and comes back summed; without,
  // each choice is a row of its own. If it `is_half` of a micro-batch, or its tape takes turns, the
  // host goes on to queue the other's work before it waits for the counts.
  Dispatch(Tape& tape, const ExpertGroup& group, const ops::ExpertWeights& experts, const Var& x,
           const Tensor& choices, const Var& gates, bool is_half = false);
  ~Dispatch();
  Dispatch(const Dispatch&) = delete;
  Dispatch& operator=(const Dispatch&) = delete;

  // For each chunk: waits for it, runs the local experts and starts the combine. Calling it early
  // only hides that.
  void run_experts();

  // Once: the first if there were gates, the second if not.
  Var mixed_outputs();
  ops::UnmixedOutputs unmixed_outputs();

  // The rows for each of this rank's slots, once the experts have run. Empty if it is alone in its
  // group.
  const std::vector<int64_t>& slot_rows() const { return slot_rows_; }

 private:
  void send();
  void yield();

  Tape& tape_;
  const ExpertGroup& group_;
  ops::ExpertWeights experts_;
  Var x_, gates_;
  Tensor choices_;
  std::vector<int64_t> slot_rows_;
  std::shared_ptr<RoutePlan> plan_;
  std::optional<EarlyMemory> memory_;  // until it is sent
  int64_t pieces_ = 1;
  bool has_run_ = false;
  std::optional<DispatchCombine> exchange_;
  ops::UnmixedOutputs outputs_;  // if nothing is exchanged; mixed already if there are gates
};

}  // namespace moiety
