#pragma once

#include <cuda_runtime_api.h>

#include "runtime/core/error.h"

namespace moiety::cuda {

inline void check(cudaError_t status, const char* action) {
  if (status != cudaSuccess) fail("CUDA failed while ", action, ": ", cudaGetErrorString(status));
}

}  // namespace moiety::cuda
