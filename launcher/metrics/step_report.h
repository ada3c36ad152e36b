#pragma once

#include <algorithm>
#include <optional>
#include <string>
#include <vector>

#include "parallel/comm/communicator.h"

namespace moiety {

using Figures = std::vector<std::pair<std::string, double>>;  // by their keys in metrics.jsonl

// One step, over all ranks. docs/monitoring.md describes each figure.
struct StepReport {
  int64_t step = 0;
  int64_t tokens = 0;
  bool has_targets = false;  // for any head whose loss has a weight
  double loss = 0;
  Figures terms;  // of the loss, unweighted; those that were computed
  double grad_norm = 0;
  std::vector<double> squared_norms;  // of the parameters in no group, and then of each group
  double learning_rate = 0;
  std::vector<double> chosen;  // [MoE layers, experts], before dropping
  std::vector<std::vector<int64_t>> expert_tokens;
  double rank_load = 1;
  double dropped = 0;
  double step_s = 0;
  CommunicationTime communication;
  std::optional<double> validation_loss;
  Figures extras;  // figures that only some steps have

  std::optional<double> term(const std::string& key) const {
    const auto found = std::ranges::find(terms, key, &Figures::value_type::first);
    return found == terms.end() ? std::nullopt : std::optional(found->second);
  }
  double tokens_per_s() const { return static_cast<double>(tokens) / step_s; }
};

// A line of metrics.jsonl, before the step is evaluated.
std::string to_json_line(const StepReport& report);
std::string with_evaluation(const std::string& line, const StepReport& evaluated);

}  // namespace moiety
