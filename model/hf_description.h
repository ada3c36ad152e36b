// From an architecture to a Hugging Face config.json.
#pragma once

#include <string>

#include "model/hf_family.h"

namespace moiety {

// What a config.json says beside the architecture.
struct HfExtras {
  std::string dtype = "float32";
  double balance_weight = 0;
};

// The architectures are resolved.
std::string write_hf_config(const config::Model& model, const HfFamily& family,
                            const HfExtras& extras = {});

struct ExportChoice {
  const HfFamily* family = nullptr;  // null if none computes exactly what the model does
  std::string explanation;           // why there is none, or what the user should know of this one
};

// The model's own family if that is exact, and otherwise the first that is.
ExportChoice choose_export_family(const config::Model& model);

}  // namespace moiety
