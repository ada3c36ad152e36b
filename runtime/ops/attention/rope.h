#pragma once

#include <vector>

#include "runtime/autograd/tape.h"
#include "runtime/base/attention_shape.h"

namespace moiety::ops {

// θ^(-2i / size) for each pair i of `size` rotated columns. YaRN and its kin rescale these.
std::vector<float> rope_frequencies(int64_t size, double theta);

// fp32 [positions, 2 · frequencies]: `amplitude` times the cosines of a position's angles, and then
// times their sines.
Tensor rope_table(Device& device, int64_t positions, const std::vector<float>& frequencies,
                  double amplitude = 1);

struct RopeHeads {
  HeadColumns columns;
  // An RMSNorm weight, or null. One as wide as a head norms each head; a wider one norms them all.
  const Parameter* norm = nullptr;
  int64_t first_rotated = 0;  // within each head
};

struct Rope {
  Tensor positions;  // int32, one for each row
  Tensor table;      // its width is how many columns of each head are rotated
  float norm_epsilon = 0;
};

// Applies QK-norm and then RoPE to each set of heads. Of the d rotated columns, i pairs with
// i + d / 2. The result is laid out like `x`, whose other columns pass through.
// They are copied, unless the result goes `into` a tensor that has them already. That may be the
// value of `x`, if no set has a norm.
Var norm_and_rotate(Tape& tape, const Var& x, const std::vector<RopeHeads>& sets, const Rope& rope,
                    const Tensor& into = {});

// For heads whose RoPE turns neighbours: puts their first `rotated` columns in that order.
Var unpair(Tape& tape, const Var& x, int64_t head_size, int64_t rotated);

}  // namespace moiety::ops
