#include "parallel/experts/dispatch_combine.h"

#include <utility>

namespace moiety {

DispatchCombine::DispatchCombine(Tape& tape, const AllToAllStage& stage, RoutePlan plan,
                                 const Var& x, const Var& gates)
    : tape_(tape), stage_(stage), plan_(std::move(plan)) {
  const int64_t count = plan_.addresses.rows();
  const Var rows = ops::permute(tape, x, plan_.by_peer, count);
  const Var row_gates = gates.defined() ? ops::permute(tape, gates, plan_.by_peer, count) : Var();
  results_ = Var(rows.value.like());

  for (size_t chunk = 0; chunk < plan_.chunks.size(); ++chunk) {
    std::vector<Transfer::Lane> lanes;
    const auto arriving = [&](const Var& source) {
      const int64_t arrived = plan_.chunks[chunk].received.back().end;
      lanes.push_back({source, Var(source.value.like({arrived, source.value.width()}))});
      return lanes.back().target;
    };
    arrivals_.push_back({arriving(rows), gates.defined() ? arriving(row_gates) : Var(),
                         arriving(Var(plan_.addresses)).value, plan_.chunks[chunk].slot_starts});
    outward_.emplace_back(tape, stage.communicator(), "the dispatch of tokens", std::move(lanes),
                          routes(chunk, false));
  }
}

std::vector<Transfer::Route> DispatchCombine::routes(size_t chunk, bool returning) const {
  std::vector<Transfer::Route> result;
  for (size_t peer = 0; peer < stage_.peers().size(); ++peer) {
    Transfer::Route& route = result.emplace_back(Transfer::Route{
        stage_.peers()[peer], plan_.chunks[chunk].sent[peer], plan_.chunks[chunk].received[peer]});
    if (returning) std::swap(route.sent, route.received);
  }
  return result;
}

void DispatchCombine::serve(const std::function<Var(const Arrival&)>& work) {
  for (size_t chunk = 0; chunk < arrivals_.size(); ++chunk) {
    outward_[chunk].wait();
    const Var outputs = work(std::exchange(arrivals_[chunk], {}));
    homeward_.emplace_back(tape_, stage_.communicator(), "the return of expert outputs",
                           std::vector<Transfer::Lane>{{outputs, results_}}, routes(chunk, true));
  }
}

Var DispatchCombine::results() {
  for (Transfer& transfer : homeward_) transfer.wait();
  return std::exchange(results_, {});
}

}  // namespace moiety
