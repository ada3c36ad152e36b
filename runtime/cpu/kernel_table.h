#pragma once

#include <array>
#include <string>
#include <vector>

#include "runtime/core/stream.h"

namespace moiety::cpu {

// Runs some rows of a launch on the calling thread.
using RowRunner = void (*)(const Launch& launch, Range rows);

// All kernels, compiled for one instruction set.
struct KernelTable {
  const char* name;
  std::array<RowRunner, kernels::List::kSize> runners;
};

extern const KernelTable kAvx2Kernels;
extern const KernelTable kAvx512Kernels;

// The tables that this processor can run, widest first. Fails if there is none.
std::vector<const KernelTable*> supported_kernel_tables();

}  // namespace moiety::cpu
