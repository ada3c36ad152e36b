#pragma once

#include <string_view>

#include "launcher/report/series.h"

namespace moiety {

// The rows that each expert computed, in one step or in several.
struct ExpertLoad {
  int64_t last_step = 0;
  int64_t layers = 0;
  std::vector<double> rows = {};  // [layers, experts]

  int64_t experts() const { return std::ssize(rows) / layers; }
  void merge(const ExpertLoad& next);

  // Over layers, the mean of (most - fewest) / mean.
  double spread() const;
  int64_t idle_experts() const;
};

// Takes the table of "expert_tokens" out of a line of metrics.jsonl, and returns the rest. In a
// large model it is 99% of the line, which a JSON parser would read ten times as slowly. `load`
// has no layers if the line has no such table.
std::string take_expert_load(std::string_view line, ExpertLoad& load);

// {layers, experts, ends, cells}. The cells are [columns, layers, experts] in base 64: 0 for no
// rows, and otherwise 128 + 32 · log2(rows / the layer's mean).
PageData expert_load_to_page(const std::vector<ExpertLoad>& columns);

}  // namespace moiety
