#pragma once

#include "runtime/optim/adamw.h"

namespace moiety {

struct AdamWUpdate {
  AdamWTensors tensors;
  AdamWStep step;
};

// adamw_update for tensors in host memory. Each set comes to the device while the one before is
// updated, and goes back under the next.
void adamw_update_from_host(const std::vector<AdamWUpdate>& sets);

}  // namespace moiety
