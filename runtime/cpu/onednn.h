#pragma once

#include <string>

#include "runtime/base/matrix.h"

namespace moiety::cpu {

// oneDNN compiles its current kernels for dense matrices of fixed sizes, and falls back to old ones
// for anything else. So it gets blocks no larger than this, padded to a few sizes.
inline constexpr int64_t kOneDnnBlock = 768;

// One such block with a batch of 1, on the calling thread. bf16 needs AVX-512's bf16 or AMX.
void onednn_gemm(const Gemm& product);

// Its name for the kernel that it takes for the block.
std::string onednn_kernel(const Gemm& product);

}  // namespace moiety::cpu
