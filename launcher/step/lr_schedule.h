#pragma once

#include "launcher/config/config.pb.h"

namespace moiety {

// Steps count from 1. The settings must be resolved.
double learning_rate_at(const config::Optimizer& settings, int64_t step);
// With stages, each has a schedule of its own.
double learning_rate_at(const config::Run& run, int64_t step);

}  // namespace moiety
