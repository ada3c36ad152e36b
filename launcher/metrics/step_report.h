#pragma once

#include <array>
#include <optional>
#include <string>
#include <vector>

#include "parallel/comm/communicator.h"

namespace moiety {

// The terms of the objective.
enum Term : uint8_t {
  kLanguage,
  kBalance,
  kImportance,
  kDiversity,
  kRouterDiversity,
  kZ,
  kClassifierTerm,
  kActionTerm,
  kContrastiveTerm,
  kTerms
};

// One step, over all ranks. docs/training.md describes each figure.
struct StepReport {
  int64_t step = 0;
  int64_t tokens = 0;
  bool has_targets = false;  // for any head whose loss has a weight
  double loss = 0;
  std::array<std::optional<double>, kTerms> terms;  // unweighted; those that were computed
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
  std::vector<std::pair<std::string, double>> extras;  // figures that only some steps have

  double tokens_per_s() const { return static_cast<double>(tokens) / step_s; }
};

// A line of metrics.jsonl, before the step is evaluated.
std::string to_json_line(const StepReport& report);
std::string with_evaluation(const std::string& line, const StepReport& evaluated);

}  // namespace moiety
