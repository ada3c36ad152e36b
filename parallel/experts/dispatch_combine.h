#pragma once

#include "parallel/experts/all_to_all_stage.h"
#include "parallel/experts/transfer.h"

namespace moiety {

// Rows that go out on one hop, are worked on, and come back. Every peer must go through all three
// stages, with or without tokens.
class DispatchCombine {
 public:
  // One chunk, as it arrives.
  struct Arrival {
    Var x, gates;
    Tensor addresses;
    std::vector<int32_t> slot_starts;
  };

  // Starts sending. `gates` may be undefined.
  DispatchCombine(Tape& tape, const AllToAllStage& stage, RoutePlan plan, const Var& x,
                  const Var& gates);

  // For each chunk: waits for it, and starts sending back the row that `work` gives for each row.
  void serve(const std::function<Var(const Arrival&)>& work);

  // Waits for the rows, which are in the order of `by_peer`.
  Var results();
  const ops::Grouping& by_peer() const { return plan_.by_peer; }

 private:
  std::vector<Transfer::Route> routes(size_t chunk, bool returning) const;

  Tape& tape_;
  const AllToAllStage& stage_;
  RoutePlan plan_;
  std::vector<Arrival> arrivals_;
  std::vector<Transfer> outward_;
  std::vector<Transfer> homeward_;
  Var results_;
};

}  // namespace moiety
