// Hugging Face models that wrap a text model of a family that we know, and add a vision tower.
#pragma once

#include "model/hf/settings.h"
#include "model/hf/tensors.h"

namespace moiety {

struct HfWrapper {
  // Where the tensors lie whose names begin with `plain` in the text family.
  struct Prefix {
    std::string plain;
    std::vector<std::string> wrapped;  // as published, and then as transformers may save them
  };

  const char* name;              // the outer `model_type`
  const char* family;            // of the text model, if `text_config` may not choose
  nlohmann::json defaults = {};  // of `text_config`, where they are not the family's
  nlohmann::json fixed = {};     // what its code does whatever `text_config` says
  bool ties_by_default = false;
  std::vector<Prefix> prefixes;      // a name takes the first that fits
  std::vector<std::string> towers;   // prefixes of the tensors that are not the text model's
  std::vector<HfName> tensors = {};  // tried before the family's
  // Whether its tower is one of our encoders, and so is trained. Its text model is then of any
  // family.
  bool has_our_tower = false;
};

std::span<const HfWrapper> hf_wrappers();
// That of a config.json, or null.
const HfWrapper* find_hf_wrapper(const nlohmann::json& config);

// The config.json that the text model would have by itself. Any other comes back as it is.
nlohmann::json unwrap_config(const nlohmann::json& config, const std::string& name);
// The text of the wrapped config.json `outer`, with the model of `plain` in it and no quantisation.
std::string wrap_config(std::string_view outer, std::string_view plain);

}  // namespace moiety
