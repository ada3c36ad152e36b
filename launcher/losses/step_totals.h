#pragma once

#include "launcher/losses/term_weights.h"
#include "launcher/losses/wide_balance.h"
#include "model/nn/objective.h"

namespace moiety {

// What the means of a step divide by.
struct StepCounts {
  double tokens = 0, sequences = 0, targets = 0, labels = 0, actions = 0, pairs = 0;
};

// Over all ranks, which call this together.
StepCounts count_step(const std::vector<Batch>& micro_batches, const World& world);

// The sums of one step. They collect on the device, and cross to the host and the other ranks once.
class StepTotals {
 public:
  StepTotals(const config::Run& run, LocalModel& model, const StepCounts& counts,
             const TermValues& weights);

  // It points into this object.
  Objective objective() const;
  // Between each micro-batch's forward and backward. All ranks call this together.
  void after_forward() {
    if (wide_balance_) wide_balance_->set_gradient();
  }
  // Of the parameters in no group, and then of each group.
  Tensor squared_norms() const { return totals_.slice({kTerms, load_start_}); }

  // The losses, norms and load. All ranks call this together.
  StepReport reduce() const;

 private:
  double divisor(Term which) const;
  bool computes(Term which) const;
  LossTerm term(Term which) const;
  int64_t load_size() const { return layers_ * experts_; }
  void add_rank_loads(std::vector<double>& totals) const;
  void report_load(std::span<const double> totals, StepReport& report) const;

  const config::Run& run_;
  LocalModel& model_;
  StepCounts counts_;
  TermValues weights_;
  int64_t layers_;
  int64_t experts_;
  int64_t load_start_;
  Tensor totals_;  // the terms, the squared norms, the chosen load, the computed load
  RouterObjective routers_;
  std::optional<WideBalance> wide_balance_;
};

}  // namespace moiety
