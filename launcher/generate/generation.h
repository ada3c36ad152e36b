#pragma once

#include "launcher/generate/sampling.h"
#include "launcher/job/local_model.h"

namespace moiety {

using Tokens = std::vector<int32_t>;

struct GenerationOptions {
  Sampling sampling;
  int64_t max_tokens = 0;
  uint64_t seed = 0;
  int32_t vocabulary = 0;  // only ids below this are drawn
  Tokens stop_tokens;      // end a sequence, and are not part of it
};

// Continues all prompts as one batch. All ranks call this together; the leading one holds the
// sequences and gets the result, and the others only run their experts.
std::vector<Tokens> generate(LocalModel& model, const std::vector<Batch>& prompts,
                             const GenerationOptions& options);

// What the classifier and the action head make of a prompt. Each is empty without its head.
struct HeadAnswer {
  std::vector<double> probabilities;
  std::vector<float> action;
};

// All ranks call this together, as they do `generate`.
std::vector<HeadAnswer> ask_heads(LocalModel& model, const std::vector<Batch>& prompts);

}  // namespace moiety
