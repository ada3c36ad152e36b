#pragma once

#include "launcher/config/config.pb.h"
#include "runtime/autograd/parameter.h"

namespace moiety {

// The weights before the first step: pretrained or fresh. It does not communicate.
void fill_starting_weights(const config::Run& run, const std::vector<Slice>& slices);

}  // namespace moiety
