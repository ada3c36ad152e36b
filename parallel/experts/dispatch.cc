#include "parallel/experts/dispatch.h"

#include "runtime/kernels/dispatch.h"
#include "runtime/ops/rows.h"

namespace moiety {
namespace {

Var summed(Tape& tape, DispatchCombine& exchange) {
  return ops::unpermute(tape, exchange.results(), exchange.by_peer());
}

// Runs this rank's experts on what arrives or, after a stage between hosts, relays it.
void compute_arrivals(Tape& tape, const ExpertGroup& group, const ops::ExpertWeights& experts,
                      const AllToAllStage& stage, DispatchCombine& exchange) {
  exchange.compute_arrivals([&](const DispatchCombine::Arrival& arrival) {
    if (!stage.is_last()) {
      const AllToAllStage& next = group.second_stage();
      DispatchCombine onward(tape, next, next.plan(arrival.addresses, true, 1), arrival.x,
                             arrival.gates);
      compute_arrivals(tape, group, experts, next, onward);
      return summed(tape, onward);
    }
    const ops::ExpertRows rows{ops::group_by(arrival.addresses, experts.up->slots()),
                               arrival.slot_starts};
    if (arrival.gates.defined())
      return ops::mix_experts(tape, arrival.x, arrival.gates, rows, experts);
    return ops::unpermute(tape, ops::expert_outputs(tape, arrival.x, rows, experts), rows.by_slot);
  });
}

Var in_pieces(Tape& tape, const ExpertGroup& group, const ops::ExpertWeights& experts,
              const std::vector<Var>& inputs, const Tensor& destinations, int64_t pieces);

// Dispatch, experts and combine at once, on {x} or {x, gates}. Without gates it gives a row for
// every choice.
Tape::Section dispatch_and_combine(const ExpertGroup& group, const ops::ExpertWeights& experts,
                                   const Tensor& destinations) {
  return [&group, experts, destinations](Tape& tape, const std::vector<Var>& inputs) {
    const bool mixed = inputs.size() > 1;
    const AllToAllStage& stage = group.first_stage(mixed);
    const int chunks = group.options().chunks;
    RoutePlan plan = stage.plan(destinations, mixed, chunks);
    // The load may lie in a few of the tokens, so a piece may need cutting again. One token from
    // each peer in each chunk cannot be cut.
    const int64_t indivisible = chunks * std::ssize(stage.peers()) * destinations.width();
    if (const int64_t limit = larger(group.options().most_rows, indivisible);
        plan.most_rows > limit) {
      return std::vector{
          in_pieces(tape, group, experts, inputs, destinations, divide_up(plan.most_rows, limit))};
    }
    DispatchCombine exchange(tape, stage, std::move(plan), inputs[0], mixed ? inputs[1] : Var());
    compute_arrivals(tape, group, experts, stage, exchange);
    ops::Grouping sources = exchange.by_peer();
    if (!mixed) sources.position = sources.position.reshaped({destinations.size(), 1});
    return std::vector{ops::unpermute(tape, exchange.results(), sources)};
  };
}

// The busiest rank could not hold all its rows until backward. So a few tokens go at a time,
// nothing is kept there, and backward sends them again.
Var in_pieces(Tape& tape, const ExpertGroup& group, const ops::ExpertWeights& experts,
              const std::vector<Var>& inputs, const Tensor& destinations, int64_t pieces) {
  std::vector<std::vector<Var>> parts;
  for (const Var& input : inputs) parts.push_back(ops::split_rows(tape, input, pieces));
  std::vector<Var> results;
  for (int64_t piece = 0; piece < pieces; ++piece) {
    std::vector<Var> own;
    for (const std::vector<Var>& part : parts) own.push_back(part[piece]);
    const Range tokens = Range{0, destinations.rows()}.part(piece, pieces);
    results.push_back(
        tape.checkpoint(own, dispatch_and_combine(group, experts, destinations.slice(tokens)))
            .front());
  }
  return ops::join_rows(tape, results);
}

}  // namespace

Dispatch::Dispatch(Tape& tape, const ExpertGroup& group, const ops::ExpertWeights& experts,
                   const Var& x, const Tensor& choices, const Var& gates)
    : tape_(tape),
      group_(group),
      experts_(experts),
      x_(x),
      gates_(gates),
      choices_(tape.remember([&] { return choices; })) {
  experts_.recomputed = group.options().recompute == ExecutionOptions::Recompute::kExperts;
  if (group.alone()) return;
  const AllToAllStage& stage = group.first_stage(gates.defined());
  RoutePlan plan = tape.remember([&] {
    return stage.plan(group.destinations(*experts.up, choices_), gates.defined(),
                      group.options().chunks);
  });
  slot_rows_ = plan.slot_rows;
  // Every rank has seen the same counts, so all decide alike.
  pieces_ = larger(1, divide_up(plan.most_rows, group.options().most_rows));
  if (pieces_ == 1) exchange_.emplace(tape, stage, std::move(plan), x, gates);
}

void Dispatch::run_experts() {
  if (std::exchange(has_run_, true)) return;
  if (exchange_) {
    compute_arrivals(tape_, group_, experts_, group_.first_stage(gates_.defined()), *exchange_);
  } else if (pieces_ > 1) {
    std::vector<Var> inputs{x_};
    if (gates_.defined()) inputs.push_back(gates_);
    outputs_ = {in_pieces(tape_, group_, experts_, inputs,
                          group_.destinations(*experts_.up, choices_), pieces_),
                choices_.like()};
    choices_.device().compute().launch(
        {choices_.size()},
        kernels::NumberChoices{choices_.data<int32_t>(), outputs_.position.data<int32_t>()});
  } else {
    // A rank that is alone in its group has expert e in slot e.
    const ops::ExpertRows rows =
        ops::rows_for_experts(ops::group_by(choices_, experts_.up->slots()), experts_);
    outputs_ = {gates_.defined() ? ops::mix_experts(tape_, x_, gates_, rows, experts_)
                                 : ops::expert_outputs(tape_, x_, rows, experts_),
                rows.by_slot.position};
  }
}

Var Dispatch::mixed_outputs() {
  run_experts();
  return exchange_ ? summed(tape_, *exchange_) : outputs_.rows;
}

ops::UnmixedOutputs Dispatch::unmixed_outputs() {
  run_experts();
  return exchange_ ? ops::UnmixedOutputs{exchange_->results(), exchange_->by_peer().position}
                   : outputs_;
}

}  // namespace moiety
