#pragma once

#include "launcher/config/config.pb.h"
#include "launcher/generate/generation.h"

namespace moiety {

// Each prompt as a batch of one example. The images and the clips take the places of their marks,
// in order, from the first prompt to the last.
std::vector<Batch> prompts_with_media(const std::vector<Tokens>& prompts,
                                      const std::vector<std::string>& images,
                                      const std::vector<std::string>& clips,
                                      const config::Run& run);

}  // namespace moiety
