#pragma once

#include "runtime/base/matrix.h"

namespace moiety::cpu {

// Whether the processor multiplies bf16 itself, with AVX-512's dot products or with AMX.
bool has_bf16_instructions();

// One product with a batch of 1 and an fp32 result, on the calling thread. bf16 operands need those
// instructions.
void onednn_gemm(const Gemm& product);

}  // namespace moiety::cpu
