#include "model/moe/router.h"

#include <numeric>

#include "runtime/math/arithmetic.h"
#include "runtime/ops/elementwise.h"
#include "runtime/ops/identity_experts.h"

namespace moiety {

Router::Router(const RouterSpec& spec, int64_t width, const Scope& scope)
    : spec_(spec), layer_(scope.next_moe_layer()), logits_(scope, "weight", spec.outputs(), width) {
  logits_.weight.hidden = false;
  logits_.weight.always_fp32 = true;
  if (spec.logit_bias) logit_bias_ = &scope.zeros("logit_bias", spec.outputs());
  if (spec.expert_scales) expert_scales_ = &scope.ones("expert_scales", spec.outputs());
  if (!spec.selection_bias) return;
  bias_ = &scope.zeros("selection_bias", spec.outputs());
  bias_->trained = false;
}

Router::Choices Router::forward(Tape& tape, const Pass& pass, const Var& x) const {
  const ops::Routing routing =
      ops::route(tape, ops::fp32_linear(tape, x, logits_.weight, logit_bias_),
                 {.k = spec_.top_k,
                  .by_sigmoid = spec_.by_sigmoid,
                  .renormalize = spec_.renormalize,
                  .bias = bias_ == nullptr ? Tensor() : bias_->value(),
                  .groups = spec_.groups,
                  .top_groups = spec_.top_groups,
                  .groups_by_best = spec_.groups_by_best,
                  .sets = spec_.by_modality,
                  .kinds = pass.modalities,
                  .sequences = pass.cache == nullptr ? pass.sequences : ops::Sequences()});
  // Capacity depends on a sequence's whole length, which generation does not know.
  const double capacity_factor = pass.cache == nullptr ? spec_.capacity_factor : 0;
  pass.hooks->on_routing(tape, pass, {layer_, routing, logits_.weight, capacity_factor});
  return {routing.choices,
          spec_.identity > 0 ? ops::real_choices(routing.choices, spec_.experts)
                             : ops::apply_capacity(routing, pass.sequences, capacity_factor),
          ops::scale(tape,
                     expert_scales_ == nullptr ? routing.gates
                                               : ops::scale_gates(tape, routing, *expert_scales_),
                     spec_.gate_scale)};
}

Cost Router::cost(const Workload& work) const {
  const double experts = spec_.outputs();
  const int64_t width = logits_.weight.shape[1];
  // In bf16, tensor cores take the weights as three bf16 terms. Others take an fp32 copy of x.
  const bool splits = work.precision == DType::kBF16 && work.tiling.tensor_cores;
  const bool casts = work.precision == DType::kBF16 && !splits;
  // Logits, scores and their two sums; choices, gates and their permutation.
  const double for_token = kWord * (2 * experts + 2 +
                                    (4 + (spec_.gate_scale == 1 ? 0 : 1) +
                                     (spec_.expert_scales ? 1 : 0) + (spec_.identity > 0 ? 2 : 0)) *
                                        spec_.top_k +
                                    (casts ? real(width) : 0));
  // Those terms, and the cosines between the weight's rows.
  const double for_half =
      (splits ? 3 * work.bytes(width) : 0) * experts + kWord * experts * experts;
  // Traffic: about ten fp32 passes over the scores, by the router's and the losses' kernels.
  return {.flops = logits_.flops(work.tokens()),
          .traffic = work.tokens() * 20 * experts,
          .saved = work.if_backward(work.tokens() * for_token + real(work.halves()) * for_half +
                                    real(work.sequences) * kWord * (2 * experts + 8)),
          .scratch = kWord * experts * (3 * work.half_tokens() + (splits ? 2 * real(width) : 0))};
}

void Router::update_bias(std::span<const double> chosen) const {
  if (spec_.bias_rate == 0 || bias_->frozen || !bias_->held) return;
  const auto loads = chosen.subspan(int64_t{layer_} * spec_.outputs(), spec_.outputs());
  const auto sum_of = [](const auto& values, Range set) {
    return std::reduce(values.begin() + set.begin, values.begin() + set.end, 0.0);
  };
  const Range real_ones{0, spec_.experts};
  const Range identity{spec_.experts, spec_.outputs()};
  std::vector<double> directions;
  for (const Range set :
       spec_.identity > 0 ? std::vector{real_ones, identity} : spec_.balanced_sets) {
    const double mean = sum_of(loads, set) / real(set.size());
    for (const double load : loads.subspan(set.begin, set.size()))
      directions.push_back((load < mean ? 1 : 0) - (load > mean ? 1 : 0));
  }
  if (const double all = sum_of(loads, {0, identity.end}); spec_.identity > 0 && all > 0) {
    // Signs alone would hold the median load. So the two kinds drift apart only by the mean's
    // error.
    const double excess = spec_.top_k * sum_of(loads, real_ones) / all - spec_.budget;
    const double shift = std::clamp(4 * excess, -2.0, 2.0) +
                         sum_of(directions, real_ones) / spec_.experts -
                         sum_of(directions, identity) / spec_.identity;
    for (int64_t expert = identity.begin; expert < identity.end; ++expert)
      directions[expert] += shift;
  }
  std::vector<float> moves;
  for (const double direction : directions)
    moves.push_back(static_cast<float>(direction * spec_.bias_rate));
  const Tensor& bias = bias_->value();
  ops::add_into(bias, bias, Tensor::from_host(bias.device(), moves));
}

}  // namespace moiety
