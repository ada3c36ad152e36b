// What a rank runs on.
#pragma once

#include "launcher/doctor/table.h"
#include "runtime/core/device.h"

namespace moiety {

// The cores that this process may run on, such as "0-3,8".
std::string allowed_cores();

// The GPU's UUID, as nvidia-smi -L prints it. Empty for a CPU.
std::string gpu_uuid(const Device& device);

// The libraries that a GPU uses for its experts and its attention in bf16.
std::string fast_paths(Device& device);

// The versions, by name, of the libraries that this process has loaded.
Record library_versions();

}  // namespace moiety
