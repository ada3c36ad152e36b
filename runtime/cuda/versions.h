// The optional libraries, for reports. Each is empty if this build lacks it, and needs no GPU.
#pragma once

#include <string>

namespace moiety::cuda {

std::string cutlass_version();
// The library that was loaded, which need not be the one that was built against.
std::string cudnn_version();

}  // namespace moiety::cuda
