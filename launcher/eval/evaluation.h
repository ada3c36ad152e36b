#pragma once

#include "launcher/data/dataset.h"
#include "launcher/job/local_model.h"
#include "launcher/metrics/step_report.h"

namespace moiety {

struct Evaluation {
  double loss;  // mean cross-entropy
  int64_t tokens;
  // By their keys in metrics.jsonl: the accuracy of answers, and the figures of each source.
  std::vector<std::pair<std::string, double>> details;

  void add_to(StepReport& report) const;
};

// Scores each sample once, and changes nothing. All ranks call this together. `between_batches` may
// throw, on all ranks at once.
Evaluation evaluate(
    LocalModel& model, const Dataset& data, int64_t micro_batch,
    const std::function<void()>& between_batches = [] {});

}  // namespace moiety
