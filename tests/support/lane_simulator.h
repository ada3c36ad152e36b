#pragma once

#include "runtime/cpu/stream.h"

namespace moiety::test {

// A GPU acted out on the CPU: the CUDA team's own code with a fiber for each lane, the arguments
// meant for cuBLASLt given to a column-major BLAS, and the GPU's way of tiling with small tiles.
cpu::Options simulated_gpu_options();

}  // namespace moiety::test
