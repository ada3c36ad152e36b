#pragma once

#include "launcher/config/config.pb.h"
#include "runtime/autograd/parameter.h"

namespace moiety {

// The weights before the first step. It does not communicate.
inline void fill_starting_weights(const config::Run& run, const std::vector<Slice>& slices) {
  for (const Slice& slice : slices) initialize(slice, run.seed());
}

}  // namespace moiety
