#pragma once

#include "launcher/config/config.pb.h"
#include "launcher/config/recipe_state.pb.h"
#include "launcher/metrics/step_report.h"

namespace moiety {

// Watches validation figures. All ranks have the same bits of those, so they decide alike.
class EarlyStopping {
 public:
  explicit EarlyStopping(const config::Run& run)
      : run_(run), settings_(run.train().early_stopping()) {}

  bool has_patterns() const { return settings_.patience() > 0 && !settings_.watch().empty(); }
  // Refuses a pattern that matches none of an evaluation's figures.
  void check_patterns(const StepReport& evaluated) const;

  // What the best checkpoint is chosen by: the figure that the first pattern matches, or else the
  // validation loss. Less is better. Empty if it is not finite.
  std::optional<double> score_of(const StepReport& report) const;

  void after_evaluation(const StepReport& report);
  // Empty while the run should go on.
  std::string reason_to_stop() const;

  void save(checkpoint::RecipeState& state) const;
  void restore(const checkpoint::RecipeState& state);

 private:
  bool watches(const std::string& key) const;

  const config::Run& run_;
  const config::EarlyStopping& settings_;
  std::vector<checkpoint::RecipeState::Watched> watched_;
};

}  // namespace moiety
