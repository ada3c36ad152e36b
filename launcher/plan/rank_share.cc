#include "launcher/plan/rank_share.h"

#include <cmath>

namespace moiety {

RankShare::RankShare(const config::Run& its_run, const Resources& its_ranks,
                     const Choices& its_choices, ItemCounts its_items)
    : run(its_run), ranks(its_ranks), choices(its_choices), items(its_items) {
  const ExpertLayout& layout = choices.layout;
  const Axes& axes = layout.axes();
  stored = real(size_of(ranks.precision));
  layers = real(moe_layer_count(run.model())) / axes.pipeline;
  peers = layout.ep_group(0).size();
  tokens = real(choices.samples(run) * items.sides * run.data().sequence_length()) / axes.context;
  passes = real(choices.micro_batches(run));
  const int64_t held = divide_up(layout.experts(), peers);
  local_experts = real(outline.expert_size() * held) / axes.pipeline;
  replicated = real(outline.replicated_size()) / axes.pipeline;
  experts_owned = local_experts * learning.share_of_experts() / layout.ep_groups_in_stage();
  replicated_owned = learning.replicated.learning / layout.ranks();
  if (learning.replicated.whole + learning.experts.whole == 0) return;

  // Whole matrices do not divide evenly.
  const WholeMatrices whole(outline.parameters, *optimizer, layout.ranks());
  const double experts = real(most_owned_experts(layout, held, std::llround(std::ceil(layers)))) /
                         std::max(1, moe_layer_count(run.model())) * learning.share_of_experts();
  if (learning.replicated.whole > 0) replicated_owned += whole.beyond_share;
  if (learning.experts.whole > 0) experts_owned = experts * real(outline.expert_size());
  whole_matrix_flops = whole.flops(experts);
}

double RankShare::base_bytes(bool of_experts) const {
  double bytes = 0;
  for (const Parameter& parameter : outline.parameters.all()) {
    if (parameter.in_base && parameter.of_experts() == of_experts)
      bytes += value_bytes(parameter, ranks.precision, ranks.tiling);
  }
  return bytes * real(of_experts ? divide_up(choices.layout.experts(), peers) : 1);
}

}  // namespace moiety
