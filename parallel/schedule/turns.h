#pragma once

#include "runtime/autograd/tape.h"

namespace moiety {

// What to run, and the tape whose `yield` ends each of its turns.
struct Taker {
  Tape& tape;
  std::function<void()> run;
};

// Runs one micro-batch's forward pass and another's backward pass in turns, so that each one's
// all-to-alls travel under the other's compute, as in DualPipe and Megatron's combined 1F1B.
// Backward has a thread of its own, for its stack alone: the two never run at once.
void take_turns(Device& device, const Taker& forward, const Taker& backward);

}  // namespace moiety
