#pragma once

#include <array>
#include <string>
#include <vector>

#include "runtime/core/stream.h"

namespace moiety::cpu {

// Runs some rows of a launch on the calling thread.
using RowRunner = void (*)(const Launch& launch, Range rows, float* workspace);

// The floats that a thread's GEMM needs for packed operands, aligned to a cache line.
inline constexpr int64_t kGemmWorkspace = 160 << 10;

// How bf16 operands are multiplied.
enum class Bf16Method : uint8_t {
  kWidened,    // as fp32
  kInt16,      // as scaled 16-bit integers, in pairs. Only with AVX2
  kInt16Vnni,  // the same, with VNNI's one instruction for two
  kNative,     // with AVX-512's bf16 dot products
  kOneDnn,     // by oneDNN, for AMX
};

// The longest sum that a method takes in one piece, and so can write as bf16 with one rounding.
constexpr int64_t unbroken_sum(Bf16Method method) {
  return method == Bf16Method::kWidened ? 256 : 512;
}

// All kernels, compiled for one instruction set.
struct KernelTable {
  const char* name;
  std::array<RowRunner, kernels::List::kSize> runners;
  // For a batch of 1. The result is fp32, or else see unbroken_sum.
  void (*multiply)(const Gemm& product, Bf16Method method, float* workspace) = nullptr;
};

// A build has those of its architecture.
extern const KernelTable kAvx2Kernels;
extern const KernelTable kAvx512Kernels;
extern const KernelTable kNeonKernels;

// The tables that this processor can run, widest first. Fails if there is none.
std::vector<const KernelTable*> supported_kernel_tables();

// Those that this processor can run with a table, fastest first.
std::vector<Bf16Method> supported_bf16_methods(const KernelTable& table);

const char* name_of(Bf16Method method);

}  // namespace moiety::cpu
