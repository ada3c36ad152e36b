#pragma once

#include <string>
#include <vector>

#include "launcher/config/config.pb.h"

namespace moiety {

// Spells out a model that comes from `model.hf_config` or `model.pretrained`, and finds its
// tokenizer and end tokens. A run that has started no longer needs its pretrained folder. Returns
// what the user should be told.
std::vector<std::string> import_model(config::Run& run);

}  // namespace moiety
