// cuDNN's fused attention. Its frontend compiles slowly, so this includes little.
#pragma once

#include <cuda_runtime_api.h>

#include <memory>
#include <string>

#include "runtime/core/fused_attention.h"

namespace moiety::cuda {

// For the current GPU. With `repeatable`, the gradients are the same bits in every run.
std::unique_ptr<FusedAttention> make_cudnn_attention(cudaStream_t stream, bool repeatable);

// A GPU that need not be there: its compute capability times 10, and its properties in cuDNN's
// JSON.
struct DescribedGpu {
  int capability;
  std::string properties;
};

// Why cuDNN has no kernel for this on that GPU, or an empty string if it has one.
std::string cudnn_objection(const DescribedGpu& gpu, const AttentionShape& shape,
                            FusedAttention::Pass pass, bool repeatable);

}  // namespace moiety::cuda
