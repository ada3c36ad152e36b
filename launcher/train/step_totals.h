#pragma once

#include "launcher/job/local_model.h"
#include "launcher/train/step_report.h"

namespace moiety {

// The sums of one step. They collect on the device, and cross to the host and the other ranks once.
class StepTotals {
 public:
  // The counts are the whole step's, over all ranks.
  StepTotals(const config::Run& run, LocalModel& model, double targets, double sequences);

  LossTerm language() const { return term(kLanguage); }
  RouterObjective router_objective() const;
  Tensor squared_norm() const { return totals_.slice({kTerms, kTerms + 1}); }

  // The losses, norm and load. All ranks call this together.
  StepReport reduce() const;

 private:
  static constexpr int64_t kLoadStart = kTerms + 1;

  LossTerm term(Term which) const;
  int64_t load_size() const { return layers_ * experts_; }
  void add_rank_loads(std::vector<double>& totals) const;
  void report_load(std::span<const double> totals, StepReport& report) const;

  LocalModel& model_;
  std::array<double, kTerms> weights_;
  int64_t layers_;
  int64_t experts_;
  double targets_;
  double sequences_;
  Tensor totals_;  // the terms, the squared norm, the chosen load, the computed load
};

}  // namespace moiety
