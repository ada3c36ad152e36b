#pragma once

#include "model/config/media.pb.h"
#include "model/nn/scope.h"
#include "runtime/ops/activation.h"

namespace moiety {

inline constexpr ops::Activation kGelu{{.gelu = 1, .mish = 0, .swish = 0, .beta = 1}};

// Declares what the activation learns. A mixture has shares for each of `kinds` kinds of row.
ops::Activation declare_curve(config::Activation activation, int64_t kinds,
                              const Declarer& declare);

}  // namespace moiety
