// Zero-computation experts, as in LongCat-Flash. A choice past the real `experts` returns its
// token.
#pragma once

#include "runtime/autograd/tape.h"

namespace moiety::ops {

// The choices, with kNone for those that need no expert.
Tensor real_choices(const Tensor& choices, int32_t experts);

// Adds to `mixed` what those choices give for x.
Var add_identity_experts(Tape& tape, const Var& mixed, const Var& x, const Tensor& choices,
                         const Var& gates, int32_t experts);

}  // namespace moiety::ops
