#pragma once

#include <map>
#include <string>

#include "model/batch.h"
#include "model/config/architecture.h"
#include "tests/support/reference.h"

namespace moiety::reference {

using Weights = std::map<std::string, Row>;

struct ModelResult {
  Rows logits;
  std::map<std::string, double> terms;  // the means, by their keys in metrics.jsonl
  std::vector<std::vector<int64_t>> expert_tokens;
};

// The whole decoder, with weights by their keys in a checkpoint.
ModelResult run_model(const config::Model& model, const Weights& weights, const Batch& batch);

}  // namespace moiety::reference
