#include "launcher/losses/term_weights.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "runtime/base/error.h"

namespace moiety {

TermWeights::TermWeights(const config::Run& run) : settings_(run.loss().tasks()) {
  const config::OutputHeads& heads = run.model().heads();
  fixed_ = {heads.language() ? settings_.language() : 0,
            run.loss().balance(),
            run.loss().importance(),
            run.loss().diversity(),
            run.loss().router_diversity(),
            run.loss().z(),
            heads.classes() > 0 ? settings_.classifier() : 0,
            heads.actions() > 0 ? settings_.action() : 0,
            heads.contrastive_width() > 0 ? settings_.contrastive() : 0};
  if (settings_.adapt() == config::Tasks::FIXED) return;
  for (const Task& task : {Task{kLanguage, "language"}, Task{kClassifierTerm, "classifier"},
                           Task{kActionTerm, "action"}, Task{kContrastiveTerm, "contrastive"}}) {
    if (fixed_[task.term] > 0) adapting_.push_back(task);
  }
}

TermValues TermWeights::current() const {
  std::vector<Term> terms;
  std::vector<double> factors;
  for (const Task& task : adapting_) {
    if (task.first_loss == 0) continue;
    terms.push_back(task.term);
    factors.push_back(settings_.adapt() == config::Tasks::INVERSE_LOSS
                          ? 1 / task.mean_loss
                          : task.mean_loss / task.first_loss);
  }
  TermValues weights = fixed_;
  if (factors.empty()) return weights;
  const double most = std::ranges::min(factors) * settings_.max_ratio();
  for (double& factor : factors) factor = std::min(factor, most);
  const double mean =
      std::reduce(factors.begin(), factors.end()) / static_cast<double>(factors.size());
  for (size_t index = 0; index < terms.size(); ++index) {
    weights[terms[index]] *= factors[index] / mean;
  }
  return weights;
}

void TermWeights::adapt(StepReport& report) {
  const TermValues weights = current();
  for (Task& task : adapting_) {
    report.extras.emplace_back(concat("task_weight/", task.name), weights[task.term]);
    // A step with no example of a task says nothing about it.
    const double loss = report.terms[task.term].value_or(0);
    if (loss <= 0) continue;
    if (task.first_loss == 0) task.first_loss = task.mean_loss = loss;
    task.mean_loss = std::lerp(loss, task.mean_loss, settings_.smoothing());
  }
}

void TermWeights::save(checkpoint::RecipeState& state) const {
  for (const Task& task : adapting_) {
    checkpoint::RecipeState::Task& saved = *state.add_tasks();
    saved.set_name(task.name);
    saved.set_first_loss(task.first_loss);
    saved.set_mean_loss(task.mean_loss);
  }
}

void TermWeights::restore(const checkpoint::RecipeState& state) {
  for (Task& task : adapting_) {
    task = {task.term, task.name};
    for (const checkpoint::RecipeState::Task& saved : state.tasks()) {
      if (saved.name() != task.name) continue;
      task.first_loss = saved.first_loss();
      task.mean_loss = saved.mean_loss();
    }
  }
}

}  // namespace moiety
