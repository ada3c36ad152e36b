// The grouped GEMM for compute capability 9.0, which gathers rows as it loads them and applies
// SwiGLU as it stores them. It compiles slowly, so it includes little.
#pragma once

#include <cuda_runtime_api.h>

#include "runtime/base/grouped_gemm.h"

namespace moiety::cuda {

// `product.whole` is one of the three products of a linear map in bf16: see ops::LinearMap. One
// operand with a row for each of the block's may have an `order`. `product.starts` is on the
// device.
void launch_hopper_gemm(const GroupedGemm& product, const SwiGluEpilogue& swiglu,
                        int multiprocessors, cudaStream_t stream);

}  // namespace moiety::cuda
