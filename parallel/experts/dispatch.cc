#include "parallel/experts/dispatch.h"

#include "runtime/autograd/recompute.h"
#include "runtime/kernels/dispatch.h"
#include "runtime/ops/rows.h"

namespace moiety {
namespace {

Var summed(Tape& tape, DispatchCombine& trip) {
  return ops::unpermute(tape, trip.results(), trip.by_peer());
}

// Runs this rank's experts on what arrives or, after a hop between hosts, passes it on.
void serve(Tape& tape, const ExpertGroup& group, int layer, const AllToAllStage& stage,
           DispatchCombine& trip) {
  trip.serve([&](const DispatchCombine::Arrival& arrival) {
    if (!stage.is_last()) {
      const AllToAllStage& next = group.second_stage();
      DispatchCombine onward(tape, next, next.plan(arrival.addresses, true, 1), arrival.x,
                             arrival.gates);
      serve(tape, group, layer, next, onward);
      return summed(tape, onward);
    }
    const ops::ExpertWeights weights = group.weights(layer);
    const ops::ExpertRows rows{ops::group_by(arrival.addresses, weights.up->slots()),
                               arrival.slot_starts};
    if (arrival.gates.defined())
      return ops::mix_experts(tape, arrival.x, arrival.gates, rows, weights);
    return ops::unpermute(tape, ops::expert_outputs(tape, arrival.x, rows, weights), rows.by_slot);
  });
}

Var in_pieces(Tape& tape, const ExpertGroup& group, int layer, const std::vector<Var>& inputs,
              const Tensor& destinations, int64_t pieces);

// A whole trip at once, on {x} or {x, gates}. Without gates it gives a row for every choice.
Section whole_trip(const ExpertGroup& group, int layer, const Tensor& destinations) {
  return [&group, layer, destinations](Tape& tape, const std::vector<Var>& inputs, bool /*again*/) {
    const bool mixed = inputs.size() > 1;
    const AllToAllStage& stage = group.first_stage(mixed);
    const int chunks = group.options().chunks;
    RoutePlan plan = stage.plan(destinations, mixed, chunks);
    // The load may lie in a few of the tokens. Up to here, it may be one token's from each peer.
    const int64_t indivisible = chunks * std::ssize(stage.peers()) * destinations.width();
    if (const int64_t limit = larger(group.options().most_rows, indivisible);
        plan.most_rows > limit) {
      return std::vector{
          in_pieces(tape, group, layer, inputs, destinations, divide_up(plan.most_rows, limit))};
    }
    DispatchCombine trip(tape, stage, std::move(plan), inputs[0], mixed ? inputs[1] : Var());
    serve(tape, group, layer, stage, trip);
    ops::Grouping sources = trip.by_peer();
    if (!mixed) sources.position = sources.position.reshaped({destinations.size(), 1});
    return std::vector{ops::unpermute(tape, trip.results(), sources)};
  };
}

// The busiest rank could not hold all its rows until backward. So a few tokens go at a time,
// nothing is kept there, and backward sends them again.
Var in_pieces(Tape& tape, const ExpertGroup& group, int layer, const std::vector<Var>& inputs,
              const Tensor& destinations, int64_t pieces) {
  std::vector<std::vector<Var>> parts;
  for (const Var& input : inputs) parts.push_back(ops::split_rows(tape, input, pieces));
  std::vector<Var> results;
  for (int64_t piece = 0; piece < pieces; ++piece) {
    std::vector<Var> own;
    for (const std::vector<Var>& part : parts) own.push_back(part[piece]);
    const Range tokens = Range{0, destinations.rows()}.part(piece, pieces);
    results.push_back(
        recomputed(tape, own, whole_trip(group, layer, destinations.slice(tokens))).front());
  }
  return ops::join_rows(tape, results);
}

}  // namespace

Dispatch::Dispatch(Tape& tape, ExpertGroup& group, int layer, const Var& x, const Var& gates,
                   SavedRouting& routing)
    : tape_(tape), group_(group), layer_(layer), x_(x), gates_(gates), choices_(routing.choices) {
  if (group.alone()) return;
  const AllToAllStage& stage = group.first_stage(gates.defined());
  if (!routing.plan) {
    routing.plan =
        stage.plan(group.destinations(layer, choices_), gates.defined(), group.options().chunks);
  }
  // Every rank has seen the same counts, so all decide alike.
  pieces_ = larger(1, divide_up(routing.plan->most_rows, group.options().most_rows));
  if (pieces_ == 1) trip_.emplace(tape, stage, *routing.plan, x, gates);
}

void Dispatch::run_experts() {
  ExpertOffload& offload = group_.offload();
  offload.use(layer_, false);
  if (trip_) {
    serve(tape_, group_, layer_, group_.first_stage(gates_.defined()), *trip_);
  } else if (pieces_ > 1) {
    run_in_pieces();
  } else {
    run_alone();
  }
  if (!offload.offloads()) return;
  tape_.record([&tape = tape_, &offload, layer = layer_] {
    tape.run_deferred();  // the layer after this one is about to give up its place
    offload.use(layer, true);
  });
}

// A rank that is a set by itself has expert e in slot e.
void Dispatch::run_alone() {
  const ops::ExpertWeights weights = group_.weights(layer_);
  const ops::ExpertRows rows =
      ops::rows_for_experts(ops::group_by(choices_, weights.up->slots()), weights);
  outputs_ = {gates_.defined() ? ops::mix_experts(tape_, x_, gates_, rows, weights)
                               : ops::expert_outputs(tape_, x_, rows, weights),
              rows.by_slot.position};
}

void Dispatch::run_in_pieces() {
  std::vector<Var> inputs{x_};
  if (gates_.defined()) inputs.push_back(gates_);
  outputs_ = {
      in_pieces(tape_, group_, layer_, inputs, group_.destinations(layer_, choices_), pieces_),
      choices_.like()};
  choices_.device().compute().launch(
      {choices_.size()},
      kernels::NumberChoices{choices_.data<int32_t>(), outputs_.position.data<int32_t>()});
}

Var Dispatch::mixed_outputs() { return trip_ ? summed(tape_, *trip_) : outputs_.rows; }

ops::UnmixedOutputs Dispatch::unmixed_outputs() {
  return trip_ ? ops::UnmixedOutputs{trip_->results(), trip_->by_peer().position} : outputs_;
}

}  // namespace moiety
