// What keeps a configuration from going on from a checkpoint, as lines to show: "" if nothing does.
#pragma once

#include "launcher/checkpoint/manifest.pb.h"

namespace moiety {

std::string architecture_differences(const checkpoint::Manifest& stored,
                                     const checkpoint::Manifest& wanted);

// Anything that changes what a sample's number stands for.
std::string data_differences(const checkpoint::Manifest& stored,
                             const checkpoint::Manifest& wanted);

}  // namespace moiety
