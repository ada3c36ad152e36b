#pragma once

#include <cuda_runtime_api.h>

#include "runtime/base/error.h"

namespace moiety::cuda {

inline void check(cudaError_t status, const char* action) {
  if (status != cudaSuccess) fail("CUDA failed while ", action, ": ", cudaGetErrorString(status));
}

// For the status of an allocation. Any failure but a lack of room is an error.
inline bool found_room(cudaError_t status) {
  if (status == cudaErrorMemoryAllocation) {
    cudaGetLastError();  // or the next launch would be blamed for it
    return false;
  }
  check(status, "allocating memory");
  return true;
}

}  // namespace moiety::cuda
