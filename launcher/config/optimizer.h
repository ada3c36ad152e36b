#pragma once

#include <memory>

#include "launcher/config/config.pb.h"
#include "runtime/optim/muon.h"

namespace moiety {

inline std::unique_ptr<Optimizer> make_optimizer(const config::Optimizer& settings) {
  const AdamW adamw(settings.beta1(), settings.beta2(), settings.epsilon());
  if (settings.kind() == config::Optimizer::MUON) return std::make_unique<Muon>(adamw);
  return std::make_unique<AdamW>(adamw);
}

}  // namespace moiety
