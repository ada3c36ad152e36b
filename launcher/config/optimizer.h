#pragma once

#include <memory>

#include "launcher/config/config.pb.h"
#include "runtime/optim/adamw.h"

namespace moiety {

inline std::unique_ptr<Optimizer> make_optimizer(const config::Optimizer& settings) {
  return std::make_unique<AdamW>(settings.beta1(), settings.beta2(), settings.epsilon());
}

}  // namespace moiety
