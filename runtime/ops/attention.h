#pragma once

#include <vector>

#include "runtime/autograd/tape.h"
#include "runtime/core/attention_shape.h"

namespace moiety::ops {

// Causal attention within each span. Their keys are their queries, and they cover all rows. A query
// sees the last `window` keys up to its own, or all if that is 0. Returns [rows, query width].
Var attention(Tape& tape, const Var& qkv, const Heads& heads, const std::vector<Span>& spans,
              int64_t window);

// For generation. Writes each span's new keys and values to the end of its rows of `cache`
// ([rows, 2 · key width]), and attends to those rows.
Tensor cached_attention(const Tensor& qkv, const Tensor& cache, const Heads& heads,
                        const std::vector<Span>& spans, int64_t window);

}  // namespace moiety::ops
