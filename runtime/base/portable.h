// What code shared by g++ and nvcc needs from the compiler.
#pragma once

#include <cstdint>

// Shared code is always inlined: an out-of-line copy compiled for AVX-512 could otherwise be
// the one that the linker keeps for every caller.
#ifdef __CUDACC__
#define MOIETY_SHARED __host__ __device__ __forceinline__
#else
#define MOIETY_SHARED inline __attribute__((always_inline))
#endif

// For a loop whose array must stay in a GPU's registers.
#ifdef __CUDA_ARCH__
#define MOIETY_UNROLL _Pragma("unroll")
#else
#define MOIETY_UNROLL
#endif

namespace moiety {

MOIETY_SHARED constexpr int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }
MOIETY_SHARED constexpr int64_t larger(int64_t a, int64_t b) { return a < b ? b : a; }
MOIETY_SHARED constexpr int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }
MOIETY_SHARED constexpr int64_t round_up(int64_t a, int64_t b) { return divide_up(a, b) * b; }

struct Range {
  int64_t begin = 0;
  int64_t end = 0;

  MOIETY_SHARED constexpr int64_t size() const { return end - begin; }

  bool operator==(const Range&) const = default;

  // One of `parts` consecutive pieces whose sizes differ by at most one.
  MOIETY_SHARED constexpr Range part(int64_t index, int64_t parts) const {
    return {begin + size() * index / parts, begin + size() * (index + 1) / parts};
  }
};

}  // namespace moiety
