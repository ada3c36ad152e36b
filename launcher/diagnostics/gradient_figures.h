// What diagnostics say about gradients. All ranks make each call together.
#pragma once

#include <nlohmann/json.hpp>

#include "launcher/step/trainer.h"

namespace moiety {

// Of the gradients that the optimizer holds, by layer or other part of the model.
nlohmann::ordered_json gradient_norms(const LocalModel& model, ShardedOptimizer& optimizer);

// Between the gradients of the losses on each two modalities' documents, over the parameters that
// both reach. Empty unless the step has two. It starts and ends with no gradients.
nlohmann::ordered_json gradient_cosines(const LocalModel& model, Trainer& trainer,
                                        const std::vector<Batch>& micro_batches);

}  // namespace moiety
