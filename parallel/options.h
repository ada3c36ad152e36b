#pragma once

#include <cstdint>

namespace moiety {

// How a pass trades time for memory and hides its communication. No choice changes the step, and
// all ranks make the same.
struct ExecutionOptions {
  enum class Recompute : uint8_t { kNothing, kExperts, kBlocks };
  // The backward passes of a pipeline whose weight gradients wait, to fill its bubbles.
  enum class Splitting : uint8_t { kNone, kLast, kAll };

  bool halves = false;  // whether the two halves of a micro-batch take turns
  bool pairs = false;   // whether a forward pass takes turns with an earlier backward pass
  int chunks = 1;       // in which a half's tokens are dispatched
  Recompute recompute = Recompute::kNothing;
  // If any rank would compute or relay more expert rows than this for one half, they go in pieces.
  int64_t most_rows = INT32_MAX / 2;
  double resident_share = 1;          // of a rank's expert slots; the rest are offloaded to the CPU
  int64_t offloaded_batch_bytes = 0;  // see apply_offloaded
  int64_t logit_rows = 0;             // that exist at once; 0 for what the device's Tiling has
  bool holds_first_gradients = false;  // see Tape::hold_earlier_weight_gradients
  Splitting splitting = Splitting::kNone;
};

}  // namespace moiety
