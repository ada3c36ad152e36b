#pragma once

#include "launcher/config/config.pb.h"
#include "launcher/config/recipe_state.pb.h"
#include "launcher/metrics/step_report.h"

namespace moiety {

using TermValues = std::array<double, kTerms>;

// The weight of each term of the objective. Those of tasks may follow their losses.
class TermWeights {
 public:
  explicit TermWeights(const config::Run& run);

  // 0 for a task that the model has no head for.
  TermValues current() const;
  // Adds the weights that the step had to its report, and then takes in its losses.
  void adapt(StepReport& report);

  void save(checkpoint::RecipeState& state) const;
  void restore(const checkpoint::RecipeState& state);

 private:
  struct Task {
    Term term;
    const char* name;
    double first_loss = 0;  // 0 until it has had one
    double mean_loss = 0;
  };

  config::Tasks settings_;
  TermValues fixed_;
  std::vector<Task> adapting_;
};

}  // namespace moiety
