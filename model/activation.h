#pragma once

#include "model/declarer.h"
#include "model/media.pb.h"
#include "runtime/ops/activation.h"

namespace moiety {

inline constexpr ops::Curve kGelu{{.gelu = 1, .mish = 0, .swish = 0, .beta = 1}};

// Declares what the activation learns. A mixture has shares for each of `kinds` kinds of row.
ops::Curve declare_curve(config::Activation activation, int64_t kinds, const Declarer& declare);

}  // namespace moiety
