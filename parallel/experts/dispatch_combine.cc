#include "parallel/experts/dispatch_combine.h"

namespace moiety {

DispatchCombine::DispatchCombine(Tape& tape, const AllToAllStage& stage, RoutePlan plan,
                                 const Var& x, const Var& gates)
    : tape_(tape), stage_(stage), plan_(std::move(plan)) {
  const int64_t count = plan_.addresses.rows();
  const Var rows = ops::permute(tape, x, plan_.by_peer, count);
  const Var row_gates = gates.defined() ? ops::permute(tape, gates, plan_.by_peer, count) : Var();
  results_ = Var(rows.value.like());
  for (const RoutePlan::Chunk& chunk : plan_.chunks) {
    std::vector<AllToAll::Operand> operands;
    const auto arriving = [&](const Var& input) {
      operands.push_back(
          {input, Var(input.value.like({chunk.splits.back().received.end, input.value.width()}))});
      return operands.back().output;
    };
    arrivals_.push_back({.x = arriving(rows),
                         .gates = gates.defined() ? arriving(row_gates) : Var(),
                         .addresses = arriving(Var(plan_.addresses, false)).value,
                         .slot_starts = chunk.slot_starts});
    dispatches_.emplace_back(tape, stage.communicator(), "the dispatch of tokens", operands,
                             chunk.splits);
  }
}

void DispatchCombine::compute_arrivals(const std::function<Var(const Arrival&)>& work) {
  for (size_t chunk = 0; chunk < arrivals_.size(); ++chunk) {
    dispatches_[chunk].wait();
    const Var outputs = work(std::exchange(arrivals_[chunk], {}));
    std::vector<Split> splits = plan_.chunks[chunk].splits;
    for (Split& split : splits) std::swap(split.sent, split.received);
    combines_.emplace_back(tape_, stage_.communicator(), "the return of expert outputs",
                           std::vector<AllToAll::Operand>{{outputs, results_}}, std::move(splits));
  }
}

Var DispatchCombine::results() {
  for (AllToAll& combine : combines_) combine.wait();
  return std::exchange(results_, {});
}

}  // namespace moiety
