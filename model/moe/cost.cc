// What an MoE layer costs. Sizes are bytes for each of the rank's own tokens, unless they say not.
#include <algorithm>

#include "model/moe/moe.h"

namespace moiety {
namespace {

// For each of a rank's own tokens, the rows that it
struct RowsPerToken {
  double sent = 0;       // sends in the first all-to-all,
  double relayed = 0;    // gets as a relay,
  double passed_on = 0;  // sends on within its host,
  double arrived = 0;    // gets for its own experts,
  double computed = 0;   // and multiplies, one for each choice.
};

RowsPerToken rows_per_token(const RouterSpec& router, const Workload& work) {
  const double k = router.top_k;
  const auto [ranks, hosts, senders] = work.group;
  RowsPerToken rows{.computed = work.load * k};
  if (ranks == 1) return rows;
  if (work.keeps_expert_outputs)
    return {.sent = k, .arrived = rows.computed, .computed = rows.computed};
  const auto reached = [&](int64_t groups) {
    return work.worst_routing ? std::min(k, real(groups))
                              : groups_reached(router.experts, router.top_k, groups);
  };
  const auto received = [&](int64_t from, int64_t groups) {
    return std::min(real(from), work.worst_routing ? rows.computed : work.load * reached(groups));
  };
  rows.sent = reached(senders > 0 ? hosts : ranks);
  rows.arrived = received(ranks, ranks);
  if (senders == 0) return rows;
  rows.relayed = received(senders, hosts);
  rows.passed_on = received(senders * router.top_k, ranks);
  return rows;
}

struct RoutedExperts {
  const MoeSpec& spec;
  const Workload& work;
  RowsPerToken rows = rows_per_token(spec.router, work);
  bool travels = work.group.ranks > 1;
  bool reprojects = work.options.recompute == ExecutionOptions::Recompute::kExperts;
  double k = spec.router.top_k;
  double choices_in_row = work.keeps_expert_outputs ? 1 : k;  // of one that is sent
  double row = work.bytes(spec.expert.width);
  double projection = padded((spec.expert.gated ? 2 : 1) * spec.expert.inner_width);
  double activation = padded(spec.expert.inner_width);

  double padded(int64_t width) const {
    return work.bytes(work.tiling.small_tasks ? padded_width(width) : width);
  }

  // All bytes of the rows that arrived, with their gates and permutations, and their up-projection.
  // The smaller half of an odd micro-batch has the larger one's buffers, and its limit on rows.
  double saved() const {
    const double tokens = work.tokens();
    const double room = travels ? real(work.halves()) * work.half_tokens() : tokens;
    return room *
               (rows.relayed * 2 * kWord * k + rows.arrived * (row + 3 * kWord * choices_in_row)) +
           (work.worst_routing ? room : tokens) * (reprojects ? 0 : rows.computed * projection) +
           tokens * (work.keeps_expert_outputs ? k * (row + kWord * k) : 0);
  }

  // The up-projection and one half's arrivals, or all that is saved if the mixer takes turns too.
  double staggered() const {
    if (work.context > 1) return saved();
    return (reprojects ? 0 : work.tokens() * rows.computed * projection) +
           (work.tokens() - work.half_tokens()) * rows.arrived * row;
  }

  // The buffers at both ends of the all-to-all and at a relay, at the fullest moment of either
  // pass.
  double in_buffers(int64_t chunks) const {
    const double at_relay = rows.relayed + rows.passed_on;
    const double own =
        chunks > 1 ? 2 * rows.sent + rows.arrived : std::max(rows.sent, rows.arrived);
    const double other_half = work.halves() > 1 ? rows.sent + std::max(rows.sent, rows.arrived) : 0;
    return (own + other_half + real(work.halves()) * at_relay) *
               (row + 2 * kWord * choices_in_row) +
           real(work.halves()) * rows.relayed * 4 * kWord * k;
  }

  // All bytes.
  double scratch() const {
    const int64_t chunks = travels ? work.options.chunks : 1;
    const double chunk = std::ceil(work.half_tokens() / real(chunks));
    const double computed = chunk * rows.computed;
    const double block = work.workers * std::min(computed, real(work.tiling.expert_rows));
    // A deferred weight gradient needs every row, and not just a block.
    const double lasting = work.with_backward && travels ? std::max(computed, block) : block;
    double bytes = computed * row +
                   lasting * (activation + (reprojects || !work.with_backward ? projection : 0));
    // A block's gathered rows, or the parts of its gates' gradients, are gone by the time that the
    // outputs are unpermuted.
    const double gate_parts =
        kWord * real(divide_up(spec.expert.inner_width, SwiGluEpilogue::kColumnsInPart));
    const double gathered = work.tiling.fused_gemm
                                ? gate_parts
                                : padded(work.tiling.small_tasks ? 0 : spec.expert.width);
    bytes += std::max(block * gathered, chunk * rows.arrived * row);
    if (spec.expert.activation != config::SILU) bytes += block * 4 * kWord;  // for a learned curve
    if (work.with_backward &&
        (spec.expert.activation != config::SILU || spec.expert.bias != Bias::kNone)) {
      const int64_t parts = ops::parts_of_slot(1) + spec.router.experts;  // at most, in all slots
      bytes += kWord * real(parts * larger(spec.expert.width,
                                           2 * spec.expert.inner_width + kernels::kActivations));
    }
    if (!work.with_backward) bytes += work.tokens() * (rows.arrived + 1) * row;
    const double sorting = kWord * 8 * std::max(k, choices_in_row * rows.arrived);
    return bytes + work.half_tokens() * (in_buffers(chunks) + sorting +
                                         (work.keeps_expert_outputs ? k + 1 : 1) * row);
  }
};

}  // namespace

double groups_reached(int64_t experts, int64_t k, int64_t groups) {
  const double outside = real(experts) - real(experts) / real(groups);
  double missed = 1;
  for (int64_t choice = 0; choice < k && experts > 0; ++choice)
    missed *= std::max(0.0, outside - real(choice)) / real(experts - choice);
  return real(groups) * (1 - missed);
}

Cost Moe::cost(const Workload& work) const {
  const RoutedExperts routed{spec_, work};
  const RowsPerToken& rows = routed.rows;
  const double tokens = work.tokens();
  const double choices = tokens * routed.k;
  const Cost expert = experts_.cost(work);  // if it took every token once

  Cost cost = router_.cost(work);
  cost.flops += spec_.router.budget * expert.flops;
  if (routed.reprojects) cost.repeated_flops += experts_.up().flops(choices);
  // A choice's row is permuted, multiplied twice and unpermuted in each pass. The diversity loss
  // reads it again for each of the token's other choices.
  cost.traffic +=
      routed.k * expert.traffic +
      choices * real(spec_.expert.width) * (work.keeps_expert_outputs ? 12 + routed.k / 2 : 8);
  cost.saved += work.if_backward(routed.saved());
  cost.scratch += routed.scratch();
  if (to_latent_ && from_latent_) {
    cost.flops += to_latent_->flops(tokens) + from_latent_->flops(tokens);
    cost.saved += work.if_backward(tokens * 2 * routed.row);
    cost.scratch += work.half_tokens() * 2 * work.bytes(spec_.width);
  }
  if (spec_.router.identity > 0) cost.scratch += work.half_tokens() * 2 * routed.row;
  if (norms_) {
    cost.saved += work.if_backward(tokens * 5 * work.bytes(spec_.width));
    cost.scratch += work.half_tokens() * (work.with_backward ? 2 : 4) * work.bytes(spec_.width);
  }
  cost.saved_if_recomputed = tokens * kWord * (routed.travels ? 4 * routed.k : routed.k);
  // The up-projection's gradient takes its place, if that was saved.
  const double deferred = routed.activation + (routed.reprojects ? routed.projection : 0);
  cost.saved_if_deferred = tokens * ((2 + rows.arrived) * routed.row + rows.computed * deferred);
  cost.in_flight = (rows.sent + rows.relayed + rows.passed_on + rows.arrived) * routed.row;
  cost.turns = routed.travels ? 2 : 0;
  cost.staggered = routed.travels ? routed.staggered() : 0;
  cost.transient =
      work.half_tokens() / work.options.chunks * rows.computed * routed.row;  // the outputs
  if (!shared_) return cost;

  const Cost shared = shared_->cost(work);
  const double inner = work.bytes(spec_.shared->inner_width);
  cost.flops += shared.flops + (shared_gate_ ? shared_gate_->flops(tokens) : 0);
  cost.traffic += shared.traffic;
  cost.saved += shared.saved + work.if_backward(shared_gate_ ? tokens * routed.row : 0);
  cost.scratch += work.half_tokens() * 4 * inner;
  cost.saved_if_deferred += tokens * 2 * inner;
  cost.saved_for_inputs += shared.saved_for_inputs;
  return cost;
}

}  // namespace moiety
