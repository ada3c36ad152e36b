// The two things that nvcc compiles.
#pragma once

#include <cuda_runtime_api.h>

#include "runtime/core/stream.h"

namespace moiety::cuda {

void launch_kernel(const Launch& launch, cudaStream_t stream);

int64_t sort_workspace_bytes(const KeySort& job);
void launch_sort(const KeySort& job, std::byte* workspace, cudaStream_t stream);

}  // namespace moiety::cuda
