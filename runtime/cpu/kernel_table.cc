#include "runtime/cpu/kernel_table.h"

#include <hwy/targets.h>

#include "runtime/base/error.h"

namespace moiety::cpu {

std::vector<const KernelTable*> supported_kernel_tables() {
  std::vector<const KernelTable*> tables;
  if ((hwy::SupportedTargets() & HWY_AVX3) != 0) tables.push_back(&kAvx512Kernels);
  if ((hwy::SupportedTargets() & HWY_AVX2) != 0) tables.push_back(&kAvx2Kernels);
  if (tables.empty()) fail("this processor lacks AVX2, which the CPU back end needs");
  return tables;
}

}  // namespace moiety::cpu
