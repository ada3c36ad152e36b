#include "launcher/step/term_weights.h"

#include <numeric>

namespace moiety {

TermWeights::TermWeights(const config::Run& run) : run_(run), settings_(run.loss().tasks()) {
  if (settings_.adapt() == config::Tasks::FIXED) return;
  for (const auto& loss : make_losses(run)) {
    for (const Term& term : loss->terms) {
      if (term.task != nullptr && term.weight > 0) adapting_.push_back({term});
    }
  }
}

std::map<std::string, double> TermWeights::factors() const {
  std::vector<std::string> keys;
  std::vector<double> raw;
  for (const Task& task : adapting_) {
    if (task.first_loss == 0) continue;
    keys.push_back(task.term.key);
    raw.push_back(settings_.adapt() == config::Tasks::INVERSE_LOSS
                      ? 1 / task.mean_loss
                      : task.mean_loss / task.first_loss);
  }
  if (raw.empty()) return {};
  const double most = std::ranges::min(raw) * settings_.max_ratio();
  for (double& factor : raw) factor = std::min(factor, most);
  const double mean = std::reduce(raw.begin(), raw.end()) / real(std::ssize(raw));
  std::map<std::string, double> by_key;
  for (size_t index = 0; index < keys.size(); ++index) by_key[keys[index]] = raw[index] / mean;
  return by_key;
}

Losses TermWeights::losses() const {
  std::map<std::string, double> by_key = factors();
  Losses all = make_losses(run_);
  for (const auto& loss : all) {
    for (Term& term : loss->terms) term.weight *= by_key.emplace(term.key, 1).first->second;
  }
  return all;
}

void TermWeights::adapt(StepReport& report) {
  std::map<std::string, double> by_key = factors();
  for (auto& [term, first_loss, mean_loss] : adapting_) {
    report.extras.emplace_back(concat("task_weight/", term.task),
                               term.weight * by_key.emplace(term.key, 1).first->second);
    // A step with no example of a task says nothing about it.
    const double loss = report.term(term.key).value_or(0);
    if (loss <= 0) continue;
    if (first_loss == 0) first_loss = mean_loss = loss;
    mean_loss = std::lerp(loss, mean_loss, settings_.smoothing());
  }
}

void TermWeights::save(checkpoint::RecipeState& state) const {
  for (const Task& task : adapting_) {
    checkpoint::RecipeState::Task& saved = *state.add_tasks();
    saved.set_name(task.term.task);
    saved.set_first_loss(task.first_loss);
    saved.set_mean_loss(task.mean_loss);
  }
}

void TermWeights::restore(const checkpoint::RecipeState& state) {
  for (Task& task : adapting_) {
    task = {task.term};
    for (const checkpoint::RecipeState::Task& saved : state.tasks()) {
      if (saved.name() == task.term.task) task = {task.term, saved.first_loss(), saved.mean_loss()};
    }
  }
}

}  // namespace moiety
