#include "parallel/dispatch.h"

#include <utility>

namespace moiety {

Dispatch::Dispatch(Tape& tape, const ExpertGroup& group, const Var& x, const Tensor& choices,
                   const Var& gates)
    : tape_(tape), group_(group) {
  if (alone()) {
    work_.push_back({x, gates, choices});
    return;
  }
  plan_ = group.plan(choices, gates.defined());
  const int64_t count = plan_.slots.rows();
  const Var rows = ops::gather_rows(tape, x, plan_.by_destination, count);
  const Var row_gates =
      gates.defined() ? ops::gather_rows(tape, gates, plan_.by_destination, count) : Var();
  results_ = Var(rows.value.like());

  for (size_t chunk = 0; chunk < plan_.chunks.size(); ++chunk) {
    std::vector<Transfer::Lane> lanes;
    const auto arriving = [&](const Var& source) {
      const int64_t arrived = plan_.chunks[chunk].received.back().end;
      lanes.push_back({source, Var(source.value.like({arrived, source.value.width()}))});
      return lanes.back().target;
    };
    work_.push_back({arriving(rows), gates.defined() ? arriving(row_gates) : Var(),
                     arriving(Var(plan_.slots)).value});
    arrivals_.emplace_back(tape, group.communicator(), "the dispatch of tokens", std::move(lanes),
                           routes(chunk, false));
  }
}

std::vector<Transfer::Route> Dispatch::routes(size_t chunk, bool returning) const {
  std::vector<Transfer::Route> result;
  for (size_t peer = 0; peer < group_.peers().size(); ++peer) {
    Transfer::Route& route = result.emplace_back(Transfer::Route{
        group_.peers()[peer], plan_.chunks[chunk].sent[peer], plan_.chunks[chunk].received[peer]});
    if (returning) std::swap(route.sent, route.received);
  }
  return result;
}

void Dispatch::run_alone(const ops::ExpertWeights& weights) {
  const Work work = std::exchange(work_.front(), {});
  const ops::ExpertRows rows =
      ops::rows_for_experts(ops::group_by(work.slots, weights.up->slots()), weights);
  results_ = work.gates.defined() ? ops::mix_experts(tape_, work.x, work.gates, rows, weights)
                                  : ops::expert_outputs(tape_, work.x, rows, weights);
  plan_.by_destination = rows.by_slot;
}

void Dispatch::run_experts(const ops::ExpertWeights& weights) {
  if (alone()) {
    run_alone(weights);
    return;
  }
  for (size_t chunk = 0; chunk < work_.size(); ++chunk) {
    arrivals_[chunk].wait();
    const Work work = std::exchange(work_[chunk], {});
    const ops::ExpertRows rows{ops::group_by(work.slots, weights.up->slots()),
                               plan_.chunks[chunk].slot_starts};
    const Var outputs =
        work.gates.defined()
            ? ops::mix_experts(tape_, work.x, work.gates, rows, weights)
            : ops::sum_to_sources(tape_, ops::expert_outputs(tape_, work.x, rows, weights),
                                  rows.by_slot);
    returns_.emplace_back(tape_, group_.communicator(), "the return of expert outputs",
                          std::vector<Transfer::Lane>{{outputs, results_}}, routes(chunk, true));
  }
}

void Dispatch::wait_for_returns() {
  for (Transfer& transfer : returns_) transfer.wait();
}

Var Dispatch::mixed_outputs() {
  wait_for_returns();
  return alone() ? results_ : ops::sum_to_sources(tape_, results_, plan_.by_destination);
}

ops::UnmixedOutputs Dispatch::unmixed_outputs() {
  wait_for_returns();
  return {results_, plan_.by_destination.position};
}

}  // namespace moiety
