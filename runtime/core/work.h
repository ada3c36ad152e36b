// What launches declare of themselves. Profiles show it, and `plan` turns it into time.
#pragma once

#include "runtime/base/grouped_gemm.h"

namespace moiety {

struct Launch;

struct KernelWork {
  int64_t launches = 0;
  double flops = 0;  // of matrix products alone
  double bytes = 0;  // read and written. One that a launch reads twice counts once

  KernelWork& operator+=(const KernelWork& other) {
    launches += other.launches;
    flops += other.flops;
    bytes += other.bytes;
    return *this;
  }
};

// Each has a rate of its own.
enum class Arithmetic : uint8_t { kFp32, kBf16, kGrouped, kAttention };

struct DeclaredWork : KernelWork {
  Arithmetic arithmetic = Arithmetic::kFp32;
  // Tells GEMMs apart. If it is empty, they are named after the interval around them.
  const char* serves = nullptr;
};

// The launch itself is not counted.
DeclaredWork work_in(const Launch& launch);

// Each of these is one launch.
DeclaredWork work_of(const Gemm& product);
// As if every group had rows.
DeclaredWork work_of(const GroupedGemm& product);
DeclaredWork work_of(const GroupedGemm& product, const SwiGluEpilogue& swiglu);

// Of a copy or a fill, which count in the interval around them.
inline DeclaredWork moving(int64_t bytes) { return {{.bytes = static_cast<double>(bytes)}}; }

}  // namespace moiety
