// DeepSeek's lightning indexer, which selects the keys that a query sees, and the loss that trains
// it.
#pragma once

#include "runtime/ops/attention/selection.h"

namespace moiety::ops {

// The keys listed for each query. A multiple of 8 keeps cuBLASLt on its fast kernels.
inline int64_t selection_width(int64_t top_k, int64_t longest) {
  return smaller(top_k, round_up(longest, 8));
}

struct IndexInputs {
  Var queries;  // [rows, heads · size]
  Var weights;  // fp32 [rows, heads]
  Var keys;     // [key rows, size]
};

// For each query, the `top_k` keys that score highest among its span's keys up to its own. Every
// query is in a span. The time grows with the square of a span's length, and the memory linearly.
Selection select_keys(const IndexInputs& inputs, const std::vector<Span>& spans, int64_t top_k);

// Adds to the term each query's KL divergence from its row of `targets` to the softmax of its
// selected keys' scores. It overwrites the targets, which are fp32 and need not sum to 1.
void indexer_loss(Tape& tape, const IndexInputs& inputs, const Selection& selection,
                  const Tensor& targets, const LossTerm& term);

// What `select_keys` takes beside its result, if no span has more keys than `length`.
int64_t select_keys_bytes(int64_t heads, int64_t length, const Tiling& tiling);

}  // namespace moiety::ops
