#pragma once

#include <array>
#include <string>
#include <vector>

#include "runtime/core/stream.h"

namespace moiety::cpu {

// Runs some rows of a launch on the calling thread.
using RowRunner = void (*)(const Launch& launch, Range rows);

// The floats that a thread's GEMM needs for packed operands, aligned to a cache line.
inline constexpr int64_t kGemmWorkspace = 160 << 10;

// All kernels, compiled for one instruction set.
struct KernelTable {
  const char* name;
  std::array<RowRunner, kernels::List::kSize> runners;
  // For a batch of 1 and an fp32 result.
  void (*multiply)(const Gemm& product, float* workspace) = nullptr;
};

extern const KernelTable kAvx2Kernels;
extern const KernelTable kAvx512Kernels;

// The tables that this processor can run, widest first. Fails if there is none.
std::vector<const KernelTable*> supported_kernel_tables();

}  // namespace moiety::cpu
