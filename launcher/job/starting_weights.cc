#include "launcher/job/starting_weights.h"

#include "launcher/hf/pretrained.h"

namespace moiety {

void fill_starting_weights(const config::Run& run, const std::vector<Slice>& slices) {
  if (run.model().pretrained().empty()) {
    for (const Slice& slice : slices) initialize(slice, run.seed());
    return;
  }
  PretrainedWeights weights(run.model());
  for (const Slice& slice : slices) weights.fill(slice, run.seed());
}

}  // namespace moiety
