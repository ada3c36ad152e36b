// Latent attention to the keys that were selected for each query. The up-projection is applied to
// the queries and the results, so that all heads multiply by one copy of a query's keys.
#pragma once

#include "runtime/ops/attention/selection.h"

namespace moiety::ops {

struct LatentInputs {
  Heads heads;
  Var queries;  // [rows, heads · size], where a head's last columns are rotated
  Var latents;  // [key rows, the rank and then those rotated columns]
  Var up;       // [rank, for each head the rest of its key and then its value]
};

// What the forward pass also tells. Each is fp32, or undefined.
struct SparseFindings {
  Tensor weights = {};  // [rows, the selection's width]: attention's, summed over the heads
  Tensor largest = {};  // for each head, raised to its largest score
};

// [rows, heads · value size].
Var sparse_attention(Tape& tape, const LatentInputs& inputs, const Selection& selection,
                     float scale, const SparseFindings& findings = {});

// What either pass takes, beyond the inputs, the result and their gradients.
int64_t sparse_attention_bytes(const Heads& heads, int64_t latent_width, int64_t top_k,
                               DType precision, const Tiling& tiling);

}  // namespace moiety::ops
