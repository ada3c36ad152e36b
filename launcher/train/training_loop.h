#pragma once

#include "launcher/data/dataset.h"
#include "launcher/job/local_model.h"

namespace moiety {

// Everything that the user gave, checked before anything is written.
struct TrainingInputs {
  config::Run run;
  std::vector<std::string> notices;
  std::unique_ptr<Dataset> training, validation;
};

// All ranks call this together.
void run_training(const TrainingInputs& inputs, LocalModel& model, int64_t micro_batch);

}  // namespace moiety
