#pragma once

#include "launcher/job/local_model.h"
#include "launcher/metrics/step_report.h"
#include "launcher/step/step_sums.h"

namespace moiety {

// Counts a step's choices of experts, and the rows that each rank computes.
class LoadTally final : public ForwardHooks {
 public:
  LoadTally(const LocalModel& model, StepSums& sums);

  void on_routing(Tape& tape, const Pass& pass, const Routed& routed) override;
  void on_dispatch(const Tape& tape, int layer, const std::vector<int64_t>& slot_rows) override;

  // Between the download of the sums and their all-reduce, and after that.
  void add_own_rows();
  void report(StepReport& report);

 private:
  std::span<const double> real_rows(int64_t layer) {
    return sums_[computed_.part(layer, layers_)].first(experts_);
  }

  const ExpertGroup& group_;
  const World& world_;
  StepSums& sums_;
  int64_t layers_ = group_.layers();
  int64_t experts_ = group_.layout().experts();
  int64_t outputs_;  // of a router, with any identity experts
  double top_k_;
  Range chosen_ = sums_.reserve(layers_ * outputs_);  // before dropping
  Range computed_ = sums_.reserve(layers_ * outputs_);
  Range by_rank_ = sums_.reserve(layers_ * world_.size());
  Range resident_ = sums_.reserve(1);           // the rows that resident experts served
  std::vector<std::vector<double>> slot_rows_;  // [layers, this rank's slots]
};

}  // namespace moiety
