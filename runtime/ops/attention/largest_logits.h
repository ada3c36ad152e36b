#pragma once

#include "runtime/ops/attention/attention.h"

namespace moiety::ops {

// For each key head, raises `largest` (fp32) to the largest scaled product of a query and a key
// that it sees. Biases and sinks do not count. It multiplies them again, since a library's
// attention does not tell.
void raise_to_largest_logits(const Tensor& largest, const Qkv& qkv, const std::vector<Span>& spans,
                             const AttentionOptions& options);

// Its scratch space, if no span has more queries or keys than `length`.
int64_t largest_logits_bytes(int64_t key_heads, int64_t length, const Tiling& tiling);

}  // namespace moiety::ops
