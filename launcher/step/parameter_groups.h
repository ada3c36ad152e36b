#pragma once

#include <optional>

#include "launcher/config/config.pb.h"
#include "launcher/config/recipe_state.pb.h"
#include "launcher/metrics/step_report.h"
#include "runtime/optim/optimizer.h"

namespace moiety {

// Decides which parameters are frozen, and how each of the others is updated.
class ParameterGroups {
 public:
  using Frozen = std::function<bool(const Parameter&)>;

  // Freezes what the first stage does, before any parameter has a gradient.
  ParameterGroups(const config::Run& run, ParameterStore& store);

  // Whether just those are frozen that should be in this step.
  bool is_entered(int64_t step) const;
  // Goes to its stage, after this many updates of the run. Returns what to freeze for that.
  [[nodiscard]] Frozen enter(int64_t step, int64_t updates);

  // Into which of the report's `squared_norms` a parameter's gradient goes.
  int64_t norms() const { return 1 + run_.optimizer().groups_size(); }
  size_t norm_of(const Parameter& parameter) const {
    return groups_[parameter.index].value_or(-1) + 1;
  }
  // The settings of the run's `update`th update, for any parameter that learns.
  std::function<UpdateStep(const Parameter&)> steps(int64_t update, const StepReport& report) const;
  void add_norms_to(StepReport& report) const;

  void save(checkpoint::RecipeState& state) const;
  // Leaves only those to learn that have moments there, and still need them after `step`.
  [[nodiscard]] Frozen restore(const checkpoint::RecipeState& state, int64_t step);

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
