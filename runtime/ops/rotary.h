#pragma once

#include "runtime/ops/attention.h"

namespace moiety::ops {

// fp32 [positions, head_size]: the cosines of a position's angles, and then their sines.
Tensor rotary_angles(Device& device, int64_t positions, int64_t head_size, double theta);

struct Rotation {
  Tensor positions;  // int32, one for each row
  Tensor angles;
  // RMSNorm weights, or null. One as wide as a head norms each head; a wider one norms them all.
  const Parameter* query_norm = nullptr;
  const Parameter* key_norm = nullptr;
  float epsilon = 0;
};

// Applies QK-norm and then RoPE to the queries and keys of `qkv`. Values pass through.
Var norm_and_rotate(Tape& tape, const Var& qkv, const Heads& heads, const Rotation& rotation);

}  // namespace moiety::ops
