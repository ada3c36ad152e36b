// What a rank sends in a step, and how much of that its compute fails to hide.
#pragma once

#include "launcher/plan/hardware.h"
#include "launcher/plan/rank_share.h"

namespace moiety {

// Bytes that one rank sends in one step.
struct Traffic {
  double within_host = 0;
  double between_hosts = 0;

  Traffic& operator+=(const Traffic& other) {
    within_host += other.within_host;
    between_hosts += other.between_hosts;
    return *this;
  }
};

struct Transfers {
  Traffic tokens;     // and all other activations
  Traffic gradients;  // and the gathering of weights
  double offloaded_bytes = 0;
  double messages = 0;  // calls of NCCL or MPI
  double communication_s = 0;
  double exposed_s = 0;
  double exposed_in_stage_s = 0;  // of that, what stretches a pipeline's bubbles too
};

// Beside forward and backward passes that compute for `passes_s`.
Transfers predict_transfers(const RankShare& share, const config::Hardware& hardware,
                            double passes_s);

}  // namespace moiety
