// Upper bounds on the pool memory that fused attention takes. They need no device.
#pragma once

#include "runtime/base/attention_shape.h"
#include "runtime/core/fused_attention.h"

namespace moiety::ops {

// For self-attention on `rows` in sequences of `length` or, if `packed`, of any lengths up to it.
// This is what one pass takes for a while, beyond the input, the output, their gradients and what
// is kept: the library's workspace, padded copies and fp32 sums. With no window, it also holds for
// attention that is not causal.
int64_t fused_attention_scratch_bytes(const Heads& heads, int64_t rows, int64_t length,
                                      int64_t window, bool repeatable, bool packed, bool backward,
                                      int64_t most_scores = kMostRepeatableScores);

// The log-sums that last from forward to backward. Cross-attention's queries count as packed.
int64_t fused_attention_kept_bytes(const Heads& heads, int64_t rows, int64_t length, bool packed);

// The most that a cross-attention op gets.
struct CrossAttentionSizes {
  int64_t spans = 0;
  int64_t queries = 0, keys = 0;  // in one span
  int64_t key_rows = 0;           // in all
};

int64_t fused_cross_attention_scratch_bytes(const Heads& heads, const CrossAttentionSizes& sizes,
                                            bool repeatable, bool backward,
                                            int64_t most_scores = kMostRepeatableScores);

}  // namespace moiety::ops
