#include "parallel/experts/dispatch.h"

#include "runtime/kernels/dispatch.h"
#include "runtime/ops/rows.h"

namespace moiety {
namespace {

Var summed(Tape& tape, DispatchCombine& exchange) {
  return ops::unpermute(tape, exchange.results(), exchange.by_peer());
}

void compute_arrivals(Tape& tape, const ops::ExpertWeights& experts, DispatchCombine& exchange) {
  exchange.compute_arrivals([&](const DispatchCombine::Arrival& arrival) {
    const ops::ExpertRows rows{ops::group_by(arrival.addresses, experts.up->slots()),
                               arrival.slot_starts};
    return arrival.gates.defined()
               ? ops::mix_experts(tape, arrival.x, arrival.gates, rows, experts)
               : ops::unpermute(tape, ops::expert_outputs(tape, arrival.x, rows, experts),
                                rows.by_slot);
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
    const TokenRoute& route = group.route(mixed);
    const int chunks = group.options().chunks;
    const std::shared_ptr<RoutePlan> plan = route.start(destinations, mixed, chunks);
    route.finish(*plan);
    // The load may lie in a few of the tokens, so a piece may need cutting again. One token from
    // each peer in each chunk cannot be cut.
    const int64_t indivisible = chunks * std::ssize(route.first().peers) * destinations.width();
    if (const int64_t limit = larger(group.options().most_rows, indivisible);
        plan->most_rows > limit) {
      return std::vector{
          in_pieces(tape, group, experts, inputs, destinations, divide_up(plan->most_rows, limit))};
    }
    DispatchCombine exchange(tape, route, plan, inputs[0], mixed ? inputs[1] : Var());
    EarlyMemory memory(destinations.device());
    exchange.send(memory);
    compute_arrivals(tape, experts, exchange);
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
                   const Var& x, const Tensor& choices, const Var& gates, bool is_half)
    : tape_(tape),
      group_(group),
      experts_(experts),
      x_(x),
      gates_(gates),
      choices_(tape.remember([&] { return choices; })) {
  experts_.recomputed = group.options().recompute == ExecutionOptions::Recompute::kExperts;
  if (group.alone()) {
    // As in larger groups, since collectives that the queue starts need one order on all ranks.
    tape.on_backward([&tape] { tape.run_deferred(); });
    return;
  }
  const TokenRoute& route = group.route(gates.defined());
  plan_ = tape.remember([&] {
    return route.start(group.destinations(*experts.up, choices_), gates.defined(),
                       group.options().chunks);
  });
  exchange_.emplace(tape, route, plan_, x, gates);
  if ((is_half || tape.takes_turns()) && plan_->counting && group.options().chunks == 1 &&
      group.communicator().overlaps()) {
    memory_.emplace(x.value.device(), group.recent_bytes(experts.up->placement.layer));
    group.communicator().postpone([this] { send(); });
  } else {
    memory_.emplace(x.value.device());
    send();
  }
}

Dispatch::~Dispatch() {
  if (memory_) group_.communicator().postpone(nullptr);
}

void Dispatch::send() {
  group_.route(gates_.defined()).finish(*plan_);
  slot_rows_ = plan_->slot_rows;
  // Every rank has seen the same counts, so all decide alike.
  pieces_ = larger(1, divide_up(plan_->most_rows, group_.options().most_rows));
  if (pieces_ > 1) {
    exchange_.reset();
  } else if (exchange_ && memory_) {
    exchange_->send(*memory_);
  }
  memory_.reset();
  plan_.reset();
}

void Dispatch::run_experts() {
  if (std::exchange(has_run_, true)) return;
  yield();
  if (memory_) group_.communicator().start_postponed();
  if (exchange_) {
    compute_arrivals(tape_, experts_, *exchange_);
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

// Also on a rank that is alone in its group, if others are not.
void Dispatch::yield() {
  if (group_.layout().largest_ep_group() > 1) tape_.yield();
}

Var Dispatch::mixed_outputs() {
  run_experts();
  yield();
  return exchange_ ? summed(tape_, *exchange_) : outputs_.rows;
}

ops::UnmixedOutputs Dispatch::unmixed_outputs() {
  run_experts();
  yield();
  return exchange_ ? ops::UnmixedOutputs{exchange_->results(), exchange_->by_peer().position}
                   : outputs_;
}

}  // namespace moiety
