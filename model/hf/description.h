// From an architecture to a Hugging Face config.json.
#pragma once

#include <string>

#include "model/hf/family.h"

namespace moiety {

// What a config.json says beside the architecture.
struct HfExtras {
  std::string dtype = "float32";
  double balance_weight = 0;
};

// The architecture is resolved.
std::string write_hf_config(const config::Model& model, const HfFamily& family,
                            const HfExtras& extras = {});

}  // namespace moiety
