#include "launcher/step/parameter_groups.h"

#include <cmath>
#include <map>
#include <set>

#include "launcher/config/recipe.h"

namespace moiety {

ParameterGroups::ParameterGroups(const config::Run& run, ParameterStore& store)
    : run_(run), store_(store), updates_missed_(store.all().size()) {
  for (const Parameter& parameter : store.all()) groups_.push_back(group_of(run, parameter.name));
  const Frozen at_start = enter(1, 0);
  for (Parameter& parameter : store.all()) parameter.frozen = at_start(parameter);
}

bool ParameterGroups::is_frozen_in(int stage, const Parameter& parameter) const {
  return is_frozen(run_, groups_[parameter.index], stage);
}

bool ParameterGroups::is_entered(int64_t step) const {
  return stage_ == stage_at(run_, step).index;
}

ParameterGroups::Frozen ParameterGroups::enter(int64_t step, int64_t updates) {
  const int stage = stage_.emplace(stage_at(run_, step).index);
  for (const Parameter& parameter : store_.all()) {
    if (parameter.frozen != is_frozen_in(stage, parameter))
      updates_missed_[parameter.index] = parameter.frozen ? updates : 0;
  }
  return [this, stage](const Parameter& parameter) { return is_frozen_in(stage, parameter); };
}

std::function<UpdateStep(const Parameter&)> ParameterGroups::steps(int64_t update,
                                                                   const StepReport& report) const {
  const config::Optimizer& settings = run_.optimizer();
  double clipped_together = report.squared_norms[0];
  for (int group = 0; group < settings.groups_size(); ++group) {
    if (!settings.groups(group).has_clip_norm())
      clipped_together += report.squared_norms[group + 1];
  }
  std::vector<UpdateStep> by_norm{
      {update, report.learning_rate, settings.weight_decay(),
       clipping_scale(std::sqrt(clipped_together), settings.clip_norm())}};
  for (const config::Group& group : settings.groups()) {
    UpdateStep step = by_norm.front();
    step.learning_rate *= group.rate_factor();
    if (group.has_weight_decay()) step.weight_decay = group.weight_decay();
    if (group.has_clip_norm()) {
      step.gradient_scale =
          clipping_scale(std::sqrt(report.squared_norms[by_norm.size()]), group.clip_norm());
    }
    by_norm.push_back(step);
  }
  return [this, by_norm](const Parameter& parameter) {
    UpdateStep step = by_norm[norm_of(parameter)];
    step.number -= updates_missed_[parameter.index];
    return step;
  };
}

void ParameterGroups::add_norms_to(StepReport& report) const {
  for (int group = 0; group < run_.optimizer().groups_size(); ++group) {
    if (is_frozen(run_, group, stage_.value_or(0))) continue;
    report.extras.emplace_back("grad_norm/" + run_.optimizer().groups(group).name(),
                               std::sqrt(report.squared_norms[group + 1]));
  }
}

void ParameterGroups::save(checkpoint::RecipeState& state) const {
  for (const Parameter& parameter : store_.all()) {
    if (parameter.frozen) state.add_frozen(parameter.name);
    if (updates_missed_[parameter.index] == 0) continue;
    checkpoint::RecipeState::Thawed& thawed = *state.add_thawed();
    thawed.set_name(parameter.name);
    thawed.set_updates(updates_missed_[parameter.index]);
  }
}

ParameterGroups::Frozen ParameterGroups::restore(const checkpoint::RecipeState& state,
                                                 int64_t step) {
  const std::set<std::string> frozen(state.frozen().begin(), state.frozen().end());
  std::map<std::string, int64_t> missed;
  for (const auto& thawed : state.thawed()) missed[thawed.name()] = thawed.updates();
  const int stage = stage_at(run_, step + 1).index;
  Frozen stays = [this, stage, frozen](const Parameter& parameter) {
    return frozen.contains(parameter.name) || is_frozen_in(stage, parameter);
  };
  for (const Parameter& parameter : store_.all())
    updates_missed_[parameter.index] = stays(parameter) ? 0 : missed[parameter.name];
  stage_.reset();
  return stays;
}

}  // namespace moiety
