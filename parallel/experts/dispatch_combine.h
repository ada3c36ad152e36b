#pragma once

#include "parallel/comm/all_to_all.h"
#include "parallel/experts/all_to_all_stage.h"

namespace moiety {

// Rows that one all-to-all stage dispatches, that are worked on, and that it combines. Every peer
// must go through all three steps, with or without tokens.
class DispatchCombine {
 public:
  // One chunk, as it arrives.
  struct Arrival {
    Var x, gates;      // [rows, width] and [rows, k]
    Tensor addresses;  // see RoutePlan
    std::vector<int32_t> slot_starts;
  };

  // Permutes the rows and starts the dispatch. `gates` may be undefined.
  DispatchCombine(Tape& tape, const AllToAllStage& stage, RoutePlan plan, const Var& x,
                  const Var& gates);

  // For each chunk: waits for it, and starts to combine the row that `work` gives for each row.
  void compute_arrivals(const std::function<Var(const Arrival&)>& work);
  // Waits for the rows, which are still permuted, in the order of `by_peer`.
  Var results();
  const ops::Grouping& by_peer() const { return plan_.by_peer; }

 private:
  Tape& tape_;
  const AllToAllStage& stage_;
  RoutePlan plan_;
  std::vector<Arrival> arrivals_;
  std::deque<AllToAll> dispatches_, combines_;
  Var results_;
};

}  // namespace moiety
