#pragma once

#include <optional>
#include <vector>

#include "runtime/autograd/tape.h"
#include "runtime/core/attention_shape.h"

namespace moiety::ops {

// `attention`, by the back end's library. Nothing if it has none, or no kernel for these shapes.
std::optional<Var> fused_attention(Tape& tape, const Var& qkv, const Heads& heads,
                                   const std::vector<Span>& spans, int64_t window);

}  // namespace moiety::ops
