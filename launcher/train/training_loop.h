#pragma once

#include "launcher/config/manifest.pb.h"
#include "launcher/config/run_folder.h"
#include "launcher/data/dataset.h"
#include "launcher/step/trainer.h"

namespace moiety {

// Everything that the user gave, checked before anything is written.
struct TrainingInputs {
  config::Run run;
  std::vector<std::string> notices;
  std::unique_ptr<Dataset> training, validation;
  bool schedule_length_given = false;
};

struct StartingPoint {
  // Where the run stands, with this job's settings and data, as its next checkpoint would say it.
  checkpoint::Manifest state;
  bool resumed = false;  // from a checkpoint in the run's own folder
};

// Fills the trainer from the folder's newest sound checkpoint, or else from the one to branch from,
// or else with starting weights. A schedule that goes on keeps its length in `inputs`, unless the
// user gave one. All ranks call this together, with the folder locked.
StartingPoint find_starting_point(TrainingInputs& inputs, const RunFolder& folder,
                                  const World& world, Trainer& trainer);

// Trains from where the run stands until its last step, or a request to stop. All ranks call this
// together.
void run_training(TrainingInputs& inputs, LocalModel& model);

}  // namespace moiety
