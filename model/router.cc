#include "model/router.h"

#include <numeric>

#include "runtime/ops/arithmetic.h"
#include "runtime/ops/diversity.h"
#include "runtime/ops/linear.h"

namespace moiety {

Router::Router(const config::Model& model, int index, const Declarer& declare)
    : settings_(model.router()),
      index_(index),
      weight_(declare.matrix("weight", model.experts().count(), model.width())) {
  weight_.always_fp32 = true;
  if (settings_.selection_bias()) {
    bias_ = &declare.zeros("selection_bias", model.experts().count());
    bias_->trained = false;
  }
}

Router::Choices Router::forward(const Pass& pass, const Var& x) const {
  const Var logits = ops::fp32_linear(pass.tape, x, weight_);
  const ops::Routing routing =
      ops::route(pass.tape, logits,
                 {settings_.top_k(), settings_.scoring() == config::Router::SIGMOID,
                  settings_.renormalize(), bias_ == nullptr ? Tensor() : bias_->value});
  if (pass.objective != nullptr) add_to_objective(pass, routing);
  // Capacity depends on a sequence's whole length, which generation does not know.
  const double capacity_factor = pass.cache == nullptr ? settings_.capacity_factor() : 0;
  return {ops::apply_capacity(routing, pass.sequences, capacity_factor), routing.gates};
}

void Router::add_to_objective(const Pass& pass, const ops::Routing& routing) const {
  const RouterObjective& objective = *pass.objective;
  const Range row{index_, index_ + 1};
  ops::tally_load(routing, pass.sequences, settings_.capacity_factor(), objective.chosen.slice(row),
                  objective.computed.slice(row));
  ops::router_losses(pass.tape, routing, pass.sequences, objective.router);
  if (objective.router_diversity.weight != 0) {
    // It is the same for every sequence.
    LossTerm term = objective.router_diversity;
    term.scale *= static_cast<double>(pass.sequences.count());
    ops::row_diversity(pass.tape, weight_, term);
  }
}

void Router::update_bias(std::span<const double> chosen) const {
  if (settings_.bias_rate() == 0) return;
  const double mean =
      std::reduce(chosen.begin(), chosen.end()) / static_cast<double>(chosen.size());
  std::vector<float> moves;
  for (const double load : chosen) {
    const int direction = (load < mean ? 1 : 0) - (load > mean ? 1 : 0);
    moves.push_back(static_cast<float>(direction * settings_.bias_rate()));
  }
  ops::add_into(bias_->value, bias_->value, Tensor::from_host(bias_->value.device(), moves));
}

}  // namespace moiety
