#pragma once

#include "launcher/data/dataset.h"
#include "launcher/job/local_model.h"

namespace moiety {

// Everything that the user gave, checked before anything is written.
struct TrainingInputs {
  config::Run run;
  std::vector<std::string> notices;
  std::unique_ptr<Dataset> training, validation;
  bool schedule_length_given = false;
};

// Trains from where the run stands until its last step, or a request to stop. All ranks call this
// together.
void run_training(TrainingInputs& inputs, LocalModel& model);

}  // namespace moiety
