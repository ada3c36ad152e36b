#include "model/moe/router.h"

#include <numeric>

#include "model/config/expert_sets.h"
#include "runtime/math/arithmetic.h"
#include "runtime/ops/diversity.h"
#include "runtime/ops/linear.h"

namespace moiety {

Router::Router(const config::Model& model, int index, const Declarer& declare)
    : settings_(model.router()),
      index_(index),
      by_modality_(experts_by_modality(model)),
      sets_(expert_sets(model)),
      weight_(declare.matrix("weight", model.experts().count(), model.width())) {
  weight_.always_fp32 = true;
  if (settings_.selection_bias()) {
    bias_ = &declare.zeros("selection_bias", model.experts().count());
    bias_->trained = false;
  }
}

Router::Choices Router::forward(const Pass& pass, const Var& x) const {
  const Var logits = ops::fp32_linear(pass.tape, x, weight_);
  const ops::Routing routing = ops::route(
      pass.tape, logits,
      {settings_.top_k(), settings_.scoring() == config::Router::SIGMOID, settings_.renormalize(),
       bias_ == nullptr ? Tensor() : bias_->value, settings_.groups(),
       settings_.has_top_groups() ? settings_.top_groups() : settings_.groups(), by_modality_,
       pass.modalities});
  if (pass.observer != nullptr) pass.observer->routing(index_, routing, pass.modalities);
  if (pass.objective != nullptr) add_to_objective(pass, routing);
  // Capacity depends on a sequence's whole length, which generation does not know.
  const double capacity_factor = pass.cache == nullptr ? settings_.capacity_factor() : 0;
  return {ops::apply_capacity(routing, pass.sequences, capacity_factor), routing.gates};
}

void Router::add_to_objective(const Pass& pass, const ops::Routing& routing) const {
  const RouterObjective& objective = *pass.objective;
  const Range row{index_, index_ + 1};
  const Tensor counts = ops::count_choices(routing.choices, pass.sequences, routing.experts());
  ops::tally_load(routing, counts, pass.sequences, settings_.capacity_factor(),
                  objective.chosen.slice(row), objective.computed.slice(row));
  ops::router_losses(pass.tape, routing, pass.sequences, objective.router,
                     objective.pooled.slice(row));
  if (objective.router_diversity.weight != 0) {
    // It is the same for every sequence.
    LossTerm term = objective.router_diversity;
    term.scale *= static_cast<double>(pass.sequences.count());
    ops::row_diversity(pass.tape, weight_, term);
  }
}

void Router::update_bias(std::span<const double> chosen) const {
  if (settings_.bias_rate() == 0 || bias_->frozen) return;
  std::vector<float> moves;
  for (const Range set : sets_) {
    const auto loads = chosen.subspan(set.begin, set.size());
    const double mean = std::reduce(loads.begin(), loads.end()) / static_cast<double>(set.size());
    for (const double load : loads) {
      const int direction = (load < mean ? 1 : 0) - (load > mean ? 1 : 0);
      moves.push_back(static_cast<float>(direction * settings_.bias_rate()));
    }
  }
  ops::add_into(bias_->value, bias_->value, Tensor::from_host(bias_->value.device(), moves));
}

}  // namespace moiety
