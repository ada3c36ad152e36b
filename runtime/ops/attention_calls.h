// Calls a library's attention on one dense batch.
#pragma once

#include "runtime/ops/attention_batches.h"

namespace moiety::ops::fused {

// The rows of `kv` and `dkv` hold keys and then values. The gradients are absent going forward.
struct Operands {
  Matrix q, kv, out;
  Matrix dout = {}, dq = {}, dkv = {};
};

// `dense` starts at the batch's first rows. `lse` is fp32 [batch, query heads, queries].
void call_library(const Calls& calls, const Side& keys, const Operands& dense, const Tensor& lse);

// The memory of a padded shape's lengths, at most.
int64_t lengths_bytes(int64_t sequences);

}  // namespace moiety::ops::fused
