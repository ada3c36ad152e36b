#include "model/footprint.h"

#include "model/media/cost.h"

namespace moiety {
namespace {

// Rows of the model's width that a block keeps beyond those of a plain one.
double extra_rows(const config::Model& model) {
  // An output norm keeps its input.
  double rows = model.norm().placement() == config::Norm::SANDWICH ? 2 : 0;
  if (has_gated_fusion(model)) {
    const auto heads = static_cast<double>(cross_heads_of(model).query_width());
    rows += (3 + 2 * heads / model.width()) / model.cross_attention().every();
  }
  return rows;
}

}  // namespace

double groups_reached(const config::Model& model, int64_t groups) {
  const double experts = model.experts().count();
  const double outside = experts - experts / static_cast<double>(groups);
  double missed = 1;
  for (int choice = 0; choice < model.router().top_k() && experts > 0; ++choice) {
    missed *= std::max(0.0, outside - choice) / (experts - choice);
  }
  return static_cast<double>(groups) * (1 - missed);
}

ActivationBytes activation_bytes(const config::Model& model, const ActivationUse& use) {
  using Recompute = Tactics::Recompute;
  constexpr double kWord = 4;  // an fp32 or an index
  const auto stored = static_cast<double>(size_of(use.precision));
  const double row = stored * model.width();
  const double k = model.router().top_k();
  const double layers = model.layers();
  const double moe_layers = moe_layer_count(model);
  const Heads heads = heads_of(model);
  const double qkv = stored * static_cast<double>(heads.width());
  const double attention = (4 + extra_rows(model)) * row +
                           stored * static_cast<double>(heads.query_width()) +
                           qkv * (model.attention().qk_norm() == config::Attention::NONE ? 1 : 2);
  const double dense = 3 * stored * model.dense().width();

  const bool travels = use.peers > 1;
  const double sent = use.keeps_expert_outputs ? k : groups_reached(model, use.peers);
  const double arrived = travels ? sent * row : 0;
  const double activations = stored * k * model.experts().width();
  const double at_experts =
      arrived + (use.tactics.recompute == Recompute::kExperts ? 0 : 2 * activations);
  const double moe = at_experts + kWord * (3 * model.experts().count() + (travels ? 8 : 4) * k) +
                     (use.keeps_expert_outputs ? k * (row + kWord * k) : 0) +
                     3 * stored * model.experts().shared_width() +
                     (model.experts().shared_gate() ? row : 0);

  // Backward holds a gradient row for each choice, and those that are travelling.
  const double turns = use.tactics.halves ? 2 : 1;
  const double passing_at_experts =
      (k * row * (use.keeps_expert_outputs ? 2 : 1) + (travels ? activations : 0)) /
          (turns * (travels ? use.tactics.chunks : 1)) +
      2 * arrived;
  const MediaCost media = media_cost(model);
  const double spread = stored / static_cast<double>(use.length);
  const double passing = 2 * row + std::max({moe_layers > 0 ? passing_at_experts : 0, 2 * qkv,
                                             dense, spread * media.passing});
  if (use.tactics.recompute == Recompute::kBlocks) {
    return {(layers + 2) * row + moe_layers * kWord * 4 * k + spread * media.kept_recomputing,
            passing + attention + std::max(moe_layers > 0 ? moe : 0, dense),
            at_experts + passing_at_experts};
  }
  return {2 * row + layers * attention + moe_layers * moe + (layers - moe_layers) * dense +
              spread * media.kept,
          passing, moe_layers * at_experts + passing_at_experts};
}

}  // namespace moiety
