#pragma once

#include <optional>

#include "launcher/config/config.pb.h"
#include "launcher/config/recipe_state.pb.h"
#include "launcher/metrics/step_report.h"
#include "runtime/autograd/parameter.h"
#include "runtime/optim/adamw.h"

namespace moiety {

// Decides which parameters are frozen, and how each of the others is updated.
class ParameterGroups {
 public:
  // Freezes what the first stage does.
  ParameterGroups(const config::Run& run, ParameterStore& store);

  // Whether just those are frozen that should be in this step.
  bool is_entered(int64_t step) const;
  // Makes that so, after this many updates of the run.
  void enter(int64_t step, int64_t updates);

  // Into which of the report's `squared_norms` a parameter's gradient goes.
  size_t norm_of(const Parameter& parameter) const {
    return groups_[parameter.index].value_or(-1) + 1;
  }
  // The settings of the run's `update`th update, for any parameter that learns.
  std::function<AdamWStep(const Parameter&)> steps(int64_t update, const StepReport& report) const;
  void add_norms_to(StepReport& report) const;

  void save(checkpoint::RecipeState& state) const;
  // Leaves only those to learn that have moments there, and still need them after `step`.
  void restore(const checkpoint::RecipeState& state, int64_t step);

 private:
  bool is_frozen_in(int stage, const Parameter& parameter) const;

  const config::Run& run_;
  ParameterStore& store_;
  std::optional<int> stage_;
  // For each parameter.
  std::vector<std::optional<int>> groups_;
  std::vector<int64_t> updates_missed_;  // before its moments began
};

}  // namespace moiety
