#pragma once

#include <nlohmann/json.hpp>

#include "launcher/metrics/step_log.h"
#include "launcher/step/trainer.h"

namespace moiety {

// One step's line of diagnostics.jsonl. It leaves no trace in training. All ranks make each call
// together.
class Diagnosis {
 public:
  // Before the step, it makes passes of its own over the step's batches.
  Diagnosis(const config::Run& run, LocalModel& model, Trainer& trainer, int64_t step,
            const std::vector<Batch>& micro_batches);

  // Once the step's gradients are there, and before they are applied.
  std::string finish();

 private:
  const LocalModel& model_;
  Trainer& trainer_;
  nlohmann::ordered_json line_;
};

// Without what follows `last_step`. Unlike the metrics, it may rightly begin after that.
std::unique_ptr<StepLog> open_diagnostics(const std::filesystem::path& path, int64_t last_step);

}  // namespace moiety
