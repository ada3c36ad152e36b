#include "model/mixers/recurrence.h"

#include "runtime/ops/gated_norm.h"

namespace moiety {
namespace {

Linear declare_input(const RecurrenceSpec& spec, const Scope& scope) {
  const ops::RecurrentHeads& heads = spec.heads;
  if (spec.delta_rule)
    return Linear::fused(scope, "qkvz", {{"qkv", heads.channels()}, {"z", heads.value_width()}},
                         spec.width);
  return {scope, "input", heads.value_width() + heads.channels() + heads.values, spec.width,
          spec.bias};
}

std::optional<Linear> declare_gates(const RecurrenceSpec& spec, const Scope& scope) {
  if (!spec.delta_rule) return {};
  return Linear::fused(scope, "ba", {{"b", spec.heads.values}, {"a", spec.heads.values}},
                       spec.width);
}

// As in Mamba-2, steps start between 0.001 and 0.1, and rates between 1 and 16.
ops::RecurrenceWeights declare_weights(const RecurrenceSpec& spec, const Scope& scope) {
  const ops::RecurrentHeads& heads = spec.heads;
  const double tap = 1 / std::sqrt(real(spec.taps));
  const int64_t keys = heads.key_width();
  return {.convolution = &scope.uniform("convolution", {spec.taps, heads.channels()}, -tap, tap),
          .convolution_bias =
              spec.convolution_bias ? &scope.zeros("convolution_bias", heads.channels()) : nullptr,
          .step_bias = &scope.uniform("step_bias", {heads.values}, std::log(0.001), std::log(0.1)),
          .log_rate = &scope.uniform("log_rate", {heads.values}, 0, std::log(16.0)),
          .skip = spec.delta_rule ? nullptr : &scope.ones("skip", heads.values),
          .first_channels = spec.delta_rule ? std::array<int64_t, 3>{0, keys, 2 * keys}
                                            : std::array<int64_t, 3>{heads.value_width() + keys,
                                                                     heads.value_width(), 0},
          .least_step = spec.least_step,
          .most_step = spec.most_step};
}

// As context parallelism shares them out.
Heads as_attention(const ops::RecurrentHeads& heads) {
  return {heads.values, heads.keys, heads.key_size, heads.value_size};
}

ops::RecurrentHeads heads_in(const HeadShare& share) {
  return {share.heads.keys, share.heads.queries, share.heads.size, share.heads.value_size};
}

}  // namespace

Recurrence::Recurrence(const RecurrenceSpec& spec, const Scope& scope)
    : spec_(spec),
      input_(declare_input(spec, scope)),
      gates_(declare_gates(spec, scope)),
      weights_(declare_weights(spec, scope)),
      norm_(scope.ones("gated_norm",
                       spec.delta_rule ? spec.heads.value_size : spec.heads.value_width())),
      output_(scope, "output", spec.width, spec.heads.value_width(), spec.bias) {}

ops::RecurrenceInputs Recurrence::views_of(const Var& projected, const Var& gates) const {
  const ops::RecurrentHeads& heads = spec_.heads;
  const int64_t first = spec_.delta_rule ? 0 : heads.value_width();
  const auto [q, k, v] = weights_.first_channels;
  const ops::Qkv qkv{{projected, {first + q, heads.keys, heads.key_size}},
                     {projected, {first + k, heads.keys, heads.key_size}},
                     {projected, {first + v, heads.values, heads.value_size}}};
  if (!spec_.delta_rule) return {qkv, {projected, {first + heads.channels(), heads.values, 1}}};
  return {qkv, {gates, {heads.values, heads.values, 1}}, {gates, {0, heads.values, 1}}};
}

Var Recurrence::mix(Tape& tape, const Pass& pass, const ops::RecurrenceInputs& inputs) const {
  if (pass.cache != nullptr) {
    const ops::RecurrentState fresh{std::ssize(pass.cache->lengths), pass.cache->capacity};
    return ops::recurrence(tape, inputs, weights_, pass.spans,
                           &pass.cache->states.emplace(this, fresh).first->second);
  }
  if (pass.context_group == nullptr) return ops::recurrence(tape, inputs, weights_, pass.spans);
  std::vector<SharedHeads> traded{
      {inputs.qkv.q, true}, {inputs.qkv.k, true}, {inputs.qkv.v, false}, {inputs.a, false}};
  if (spec_.delta_rule) traded.push_back({inputs.b, false});
  return pass.context_group->with_heads(
      tape, as_attention(spec_.heads), traded, std::ssize(pass.batch->tokens),
      [&](const std::vector<ops::HeadView>& own, const HeadShare& share) {
        ops::RecurrenceWeights weights = weights_;
        weights.first_head = share.queries.begin;
        weights.first_channels[0] += share.keys.begin * spec_.heads.key_size;
        weights.first_channels[1] += share.keys.begin * spec_.heads.key_size;
        weights.first_channels[2] += share.queries.begin * spec_.heads.value_size;
        return ops::recurrence(
            tape, {{own[0], own[1], own[2]}, own[3], spec_.delta_rule ? own[4] : ops::HeadView{}},
            weights, pass.spans);
      });
}

AsyncVar Recurrence::forward(Tape& tape, const Pass& pass, const Var& x) const {
  const ops::RecurrentHeads& heads = spec_.heads;
  const Var projected = input_.forward(tape, x);
  const Var mixed = mix(tape, pass, views_of(projected, gates_ ? gates_->forward(tape, x) : Var()));
  return output_.forward(
      tape, ops::gated_norm(tape, mixed, {projected, spec_.delta_rule ? heads.channels() : 0},
                            norm_, spec_.delta_rule ? heads.values : heads.keys, spec_.epsilon,
                            !spec_.delta_rule));
}

Cost Recurrence::cost(const Workload& work) const {
  const ops::RecurrentHeads& heads = spec_.heads;
  const double tokens = work.tokens();
  const double row = work.bytes(spec_.width);
  const double projected = work.bytes(heads.channels() + heads.value_width() + 2 * heads.values);
  const double out = work.bytes(heads.value_width());

  // In a context-parallel group, the rank mixes all rows of some heads.
  ops::RecurrentHeads own{};
  double sent = 0;
  for (int64_t rank = 0; rank < work.context; ++rank) {
    const ops::RecurrentHeads share = heads_in({as_attention(heads), rank, work.context});
    if (share.values > own.values) own = share;
    sent += work.context > 1 ? work.bytes(share.channels() + 2 * share.values) : 0;
  }
  const Workload whole = work.unshared();
  const double arrived = work.context > 1 ? work.bytes(own.channels() + 2 * own.values) : 0;
  const double scan = real(ops::recurrence_scratch_bytes(
      own, spec_.delta_rule, spec_.taps * divide_up(heads.channels(), own.channels()),
      std::llround(whole.half_tokens()), work.with_backward, work.tiling, work.workers));
  const double mixing = tokens * ops::recurrence_flops(heads, spec_.delta_rule);
  // Traffic: the projection in both passes, and the scan's fp32 tensors.
  return {
      .flops = input_.flops(tokens) + (gates_ ? gates_->flops(tokens) : 0) + output_.flops(tokens) +
               mixing,
      .repeated_flops = mixing,
      .traffic = tokens * 30 * real(heads.channels()),
      .saved = work.if_backward(tokens * (projected + 2 * out) + whole.tokens() * arrived),
      .scratch =
          scan +
          work.half_tokens() * (projected + 2 * row + sent + (work.with_backward ? 0 : 2 * out)) +
          whole.half_tokens() * (arrived + (work.context > 1 ? work.bytes(own.value_width()) : 0)) +
          work.other_half_in_flight(),
      .transient = scan,
      .saved_if_deferred = tokens * (projected + row),
      .turns = work.context > 1 ? 2.0 : 0,
      .state = kWord * real(2 * heads.state_size()) + real(spec_.taps) * projected};
}

}  // namespace moiety
