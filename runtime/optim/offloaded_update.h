#pragma once

#include "runtime/optim/optimizer.h"

namespace moiety {

// Optimizer::apply for tensors in host memory. Each piece of them comes to the device while the one
// before is updated, and goes back under the next.
void apply_offloaded(const Optimizer& optimizer, const std::vector<Update>& updates);

// What that takes on the device, if no update of the parameter has more elements than `largest`.
int64_t offloaded_update_bytes(const Optimizer& optimizer, const Parameter& parameter,
                               int64_t largest, DType precision);

}  // namespace moiety
