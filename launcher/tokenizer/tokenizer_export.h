#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "model/hf/family.h"

namespace moiety {

// Makes the tokenizer's files in an export's `folder`, which came from `source`, give the ids that
// training had and agree on the model's stop tokens. Returns what the user should be told.
std::vector<std::string> settle_exported_tokenizer(const std::filesystem::path& source,
                                                   const std::filesystem::path& folder,
                                                   const config::Model& model,
                                                   const HfFamily& family, bool transformers_only);

}  // namespace moiety
