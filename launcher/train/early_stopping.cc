#include "launcher/train/early_stopping.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "launcher/config/recipe.h"
#include "runtime/base/error.h"

namespace moiety {
namespace {

std::map<std::string, double> validation_figures(const StepReport& report) {
  std::map<std::string, double> figures;
  if (report.validation_loss) figures["validation_loss"] = *report.validation_loss;
  for (const auto& [key, value] : report.extras) {
    if (key.starts_with("validation_")) figures[key] = value;
  }
  return figures;
}

// Whether the key ends in `quantity`, less any slash and source's name.
bool measures(const std::string& key, const char* quantity) {
  return absl::EndsWith(key.substr(0, key.find('/')), quantity);
}

bool should_fall(const std::string& key) { return measures(key, "loss") || measures(key, "error"); }

}  // namespace

bool EarlyStopping::watches(const std::string& key) const {
  if (settings_.patience() == 0) return false;
  if (settings_.watch().empty()) return measures(key, "loss");
  return std::ranges::any_of(settings_.watch(),
                             [&](const std::string& pattern) { return matches(pattern, key); });
}

void EarlyStopping::check_patterns(const StepReport& evaluated) const {
  std::vector<std::string> keys;
  for (const auto& [key, value] : validation_figures(evaluated)) keys.push_back(key);
  for (const std::string& pattern : settings_.watch()) {
    const auto is_matched = [&](const std::string& key) { return matches(pattern, key); };
    if (std::ranges::any_of(keys, is_matched)) continue;
    refuse("train.early_stopping.watch \"", pattern, "\" matches no figure. This run has ",
           absl::StrJoin(keys, ", "));
  }
}

std::optional<double> EarlyStopping::score_of(const StepReport& report) const {
  const std::string pattern = settings_.watch().empty() ? "validation_loss" : settings_.watch(0);
  for (const auto& [key, value] : validation_figures(report)) {
    if (!matches(pattern, key)) continue;
    return std::isfinite(value) ? std::optional(should_fall(key) ? value : -value) : std::nullopt;
  }
  return std::nullopt;
}

void EarlyStopping::after_evaluation(const StepReport& report) {
  // The extra evaluation at a run's last step must not count if the run is then extended.
  if (settings_.patience() == 0 || report.step % run_.train().eval_every() != 0) return;
  if (stage_at(run_, report.step).index + 1 < stage_count(run_)) return;
  std::vector<checkpoint::RecipeState::Watched> now;
  for (const auto& [key, value] : validation_figures(report)) {
    if (!watches(key)) continue;
    const auto before = std::ranges::find(watched_, key, &checkpoint::RecipeState::Watched::key);
    const bool known = before != watched_.end();
    if (!known && !std::isfinite(value)) continue;
    checkpoint::RecipeState::Watched& figure = now.emplace_back();
    if (known) figure = *before;
    const double gain = should_fall(key) ? figure.best() - value : value - figure.best();
    figure.set_evaluations_since(figure.evaluations_since() + 1);
    if (!known || gain > settings_.min_change()) {
      figure.set_key(key);
      figure.set_best(value);
      figure.set_best_step(report.step);
      figure.set_evaluations_since(0);
    }
  }
  watched_ = std::move(now);
}

std::string EarlyStopping::reason_to_stop() const {
  for (const checkpoint::RecipeState::Watched& figure : watched_) {
    if (figure.evaluations_since() < settings_.patience()) continue;
    return concat(figure.key(), " has not improved on its ", figure.best(), " of step ",
                  figure.best_step());
  }
  return "";
}

void EarlyStopping::save(checkpoint::RecipeState& state) const {
  state.mutable_watched()->Assign(watched_.begin(), watched_.end());
}

void EarlyStopping::restore(const checkpoint::RecipeState& state) {
  watched_.assign(state.watched().begin(), state.watched().end());
  std::erase_if(watched_, [&](const auto& figure) { return !watches(figure.key()); });
}

}  // namespace moiety
