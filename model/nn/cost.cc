#include "model/nn/cost.h"

#include <algorithm>
#include <cmath>

#include "parallel/context/context_group.h"

namespace moiety {
namespace {

// The rank attends with all rows of some heads. Those take the place of its own rows' QKV, and
// messages of the same size come and go.
Cost shared_attention_cost(const Workload& work, AttentionSite site) {
  const Heads all = std::exchange(site.heads, {});
  double sent = 0;
  for (int64_t rank = 0; rank < work.context; ++rank) {
    const Heads share = HeadShare(all, rank, work.context).heads;
    if (share.queries > site.heads.queries) site.heads = share;
    sent += work.bytes(share.width());
  }
  const Workload whole = work.unshared();
  const double row = work.bytes(site.heads.width() + site.heads.output_width());
  const double parts = site.biased ? kWord * real(all.queries * kModalities * kModalities) : 0;
  Cost cost = self_attention_cost(whole, site);
  cost.turns = 2;
  cost.saved += work.if_backward(whole.tokens() * row - work.tokens() * work.bytes(all.width()));
  cost.saved_for_inputs = cost.saved;
  cost.scratch += whole.half_tokens() * (row + parts + 2 * kWord * real(site.heads.queries)) +
                  work.half_tokens() * (sent + work.bytes(all.width())) +
                  work.other_half_in_flight() - whole.other_half_in_flight();
  return cost;
}

}  // namespace

Cost& Cost::then(const Cost& next) {
  flops += next.flops;
  repeated_flops += next.repeated_flops;
  traffic += next.traffic;
  // What the next one saves does not exist yet going forward, and is gone again going backward.
  const double lasting = std::max(scratch - transient - next.saved, next.scratch - next.transient);
  scratch = std::max(scratch - next.saved, next.scratch);
  transient = scratch - lasting;
  saved += next.saved;
  saved_if_recomputed += next.saved_if_recomputed;
  saved_if_deferred += next.saved_if_deferred;
  saved_for_inputs += next.saved_for_inputs;
  tables = std::max(tables, next.tables);
  in_flight = std::max(in_flight, next.in_flight);
  turns += next.turns;
  staggered = next.staggered;
  cache += next.cache;
  state += next.state;
  return *this;
}

Cost Cost::checkpointed(const Workload& work, int64_t width) const {
  if (!work.recomputes_blocks()) return *this;
  Cost cost = *this;
  cost.repeated_flops += flops + repeated_flops / 3;
  cost.saved = work.tokens() * work.bytes(width) + saved_if_recomputed;
  cost.scratch = peak();
  cost.staggered = 0;
  return cost;
}

Cost self_attention_cost(const Workload& work, const AttentionSite& site) {
  if (work.context > 1) return shared_attention_cost(work, site);
  const Heads& heads = site.heads;
  const double tokens = work.tokens();
  const double length = real(work.length);
  const double window =
      site.options.window == 0 ? length : std::min(length, real(site.options.window));
  const double keys =
      site.options.causal ? window - window * window / length / 2 : length;  // on average
  const double scores = tokens * keys * real(heads.queries);
  const double lse = work.is_fused(site)
                         ? real(ops::fused_attention_kept_bytes(heads, std::llround(tokens),
                                                                work.length, work.packed))
                         : tokens * kWord * real(heads.queries);
  const double scratch = attention_scratch(work, site);
  // On the CPU the scores pass through memory.
  return {.flops = 2 * scores * real(heads.size + heads.value_size),
          .repeated_flops = 2 * scores * real(heads.size),
          .traffic = work.tiling.small_tasks ? 8 * scores : 0,
          .saved = work.if_backward(lse),
          .scratch = scratch + work.other_half_in_flight(),
          .transient = scratch};
}

double attention_scratch(const Workload& work, const AttentionSite& site) {
  const Heads& heads = site.heads;
  const int64_t sequences = work.half_sequences();
  if (work.is_fused(site)) {
    const auto bytes = [&](bool backward) {
      const ops::FusedAttentionPass pass{
          heads, backward, {.repeatable = work.repeatable, .ragged = work.ragged}, site.has_sinks};
      if (site.layout != ops::QkvLayout::kCross)
        return ops::fused_attention_scratch_bytes(pass, sequences * site.queries, site.queries, 0,
                                                  work.packed);
      return ops::fused_cross_attention_scratch_bytes(
          pass, {.spans = larger(2, work.context_items) * sequences,
                 .queries = site.queries,
                 .keys = site.keys,
                 .key_rows = site.keys * sequences});
    };
    return real(larger(bytes(false), bytes(work.with_backward)));
  }
  return real(ops::blocked_attention_scratch_bytes(heads, larger(site.queries, site.keys),
                                                   work.precision, work.tiling, work.workers));
}

}  // namespace moiety
