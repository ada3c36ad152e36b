#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "launcher/config/config.pb.h"

namespace moiety {

// A file with "key=value" overrides applied, as the user gave it.
config::Run read_config(const std::filesystem::path& path,
                        const std::vector<std::string>& overrides);

// Spells out the model, fills in defaults and makes data paths absolute. Settings that depend on
// the job's size stay unset. Refuses what cannot work, and returns what the user should be told.
std::vector<std::string> resolve(config::Run& run);

}  // namespace moiety
