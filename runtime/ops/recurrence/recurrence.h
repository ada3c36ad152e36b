// The token mixing of Gated DeltaNet and Mamba-2: a short convolution, SiLU, and the recurrence of
// kernels/scan.h. Mamba's C, B and x are q, k and v. Each span starts afresh.
#pragma once

#include "runtime/ops/attention/attention.h"

namespace moiety::ops {

struct RecurrentHeads {
  int64_t keys, values;  // each head of q and k serves values / keys neighbours
  int64_t key_size, value_size;

  bool operator==(const RecurrentHeads&) const = default;

  int64_t key_width() const { return keys * key_size; }
  int64_t value_width() const { return values * value_size; }
  int64_t channels() const { return 2 * key_width() + value_width(); }
  int64_t state_size() const { return key_size * value_width(); }
};

// q, k and v are views of one Var, and so are a and b, which have one column for each head of v. No
// other op may read these columns.
struct RecurrenceInputs {
  Qkv qkv;
  HeadView a;       // gives the step
  HeadView b = {};  // gives the strength of the delta rule. Without it, this is Mamba-2

  RecurrentHeads heads() const {
    return {qkv.k.columns.count, qkv.v.columns.count, qkv.k.columns.size, qkv.v.columns.size};
  }
};

// All fp32. They may be for more heads than the inputs have.
struct RecurrenceWeights {
  const Parameter* convolution;  // [taps, channels]
  const Parameter* convolution_bias;
  const Parameter *step_bias, *log_rate, *skip;  // dt_bias, A_log and D. The last may be null
  std::array<int64_t, 3> first_channels;         // of q, k and v
  int64_t first_head = 0;
  float least_step = 0, most_step = INFINITY;
};

// What generation keeps of each sequence, whatever its length. The op makes the tensors.
struct RecurrentState {
  int64_t sequences, capacity;  // sequence s has the keys from s · capacity on
  Tensor history = {}, states = {};
};

// [rows, the width of v].
Var recurrence(Tape& tape, const RecurrenceInputs& inputs, const RecurrenceWeights& weights,
               const std::vector<Span>& spans, RecurrentState* kept = nullptr);

// The most that either pass takes beyond its inputs, its output and their gradients.
int64_t recurrence_scratch_bytes(const RecurrentHeads& heads, bool delta_rule, int64_t taps,
                                 int64_t rows, bool backward, const Tiling& tiling, int workers);
// Of the forward pass's matrix products, for each row.
double recurrence_flops(const RecurrentHeads& heads, bool delta_rule);

}  // namespace moiety::ops
