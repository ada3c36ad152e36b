#include "launcher/job/starting_weights.h"

#include <optional>

#include "launcher/hf/encoder_weights.h"
#include "launcher/hf/pretrained.h"

namespace moiety {

void fill_starting_weights(const config::Run& run, const std::vector<Slice>& slices) {
  std::optional<PretrainedWeights> decoder;
  if (!run.model().pretrained().empty()) decoder.emplace(run.model());
  const EncoderWeights encoders(run.model());
  for (const Slice& slice : slices) {
    if (encoders.fill(slice)) continue;
    if (decoder) {
      decoder->fill(slice, run.seed());
    } else {
      initialize(slice, run.seed());
    }
  }
}

}  // namespace moiety
