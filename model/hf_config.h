#pragma once

#include <optional>

#include "model/architecture.pb.h"

namespace moiety {

struct HfArchitecture {
  config::Model model;
  // Hugging Face's `router_aux_loss_coef`, which multiplies top_k times our balance loss.
  std::optional<double> aux_loss_coefficient;
};

// Reads the file that `amendments.hf_config` names, and applies the other fields on top. A setting
// that moiety does not implement is refused by name.
HfArchitecture read_hf_config(const config::Model& amendments);

}  // namespace moiety
