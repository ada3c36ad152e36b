#pragma once

#include "launcher/data/dataset.h"
#include "launcher/job/local_model.h"
#include "launcher/train/step_report.h"

namespace moiety {

struct Evaluation {
  double loss;  // mean cross-entropy
  int64_t tokens;

  void add_to(StepReport& report) const { report.validation_loss = loss; }
};

// Scores each sample once, and changes nothing. All ranks call this together.
Evaluation evaluate(LocalModel& model, const Dataset& data, int64_t micro_batch);

}  // namespace moiety
