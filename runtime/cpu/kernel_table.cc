#include "runtime/cpu/kernel_table.h"

#include <hwy/targets.h>
#include <oneapi/dnnl/dnnl.hpp>

#include "runtime/base/error.h"

namespace moiety::cpu {

#ifdef __aarch64__

std::vector<const KernelTable*> supported_kernel_tables() { return {&kNeonKernels}; }

std::vector<Bf16Method> supported_bf16_methods(const KernelTable& /*table*/) {
  return {Bf16Method::kWidened};
}

#else

namespace {

using dnnl::cpu_isa;

// ONEDNN_MAX_CPU_ISA limits this, as it does PyTorch. An instruction set has the bits of those
// that it includes.
bool has(cpu_isa isa) {
  const auto wanted = static_cast<unsigned>(isa);
  return (static_cast<unsigned>(dnnl::get_effective_cpu_isa()) & wanted) == wanted;
}

}  // namespace

std::vector<const KernelTable*> supported_kernel_tables() {
  if ((hwy::SupportedTargets() & HWY_AVX2) == 0)
    fail("this processor lacks AVX2, which the CPU back end needs");
  if (has(cpu_isa::avx512_core)) return {&kAvx512Kernels, &kAvx2Kernels};
  return {&kAvx2Kernels};
}

std::vector<Bf16Method> supported_bf16_methods(const KernelTable& table) {
  using enum Bf16Method;
  if (&table == &kAvx2Kernels) {
    if (has(cpu_isa::avx2_vnni)) return {kInt16Vnni, kInt16, kWidened};
    return {kInt16, kWidened};
  }
  if (has(cpu_isa::avx512_core_amx)) return {kOneDnn, kNative, kInt16Vnni, kWidened};
  if (has(cpu_isa::avx512_core_bf16)) return {kNative, kInt16Vnni, kOneDnn, kWidened};
  if (has(cpu_isa::avx512_core_vnni)) return {kInt16Vnni, kWidened};
  return {kWidened};  // its two vector ports take as long for a pair of integers as for two floats
}

#endif

const char* name_of(Bf16Method method) {
  constexpr std::array kNames{"fp32", "int16", "int16 with VNNI", "AVX-512 BF16", "oneDNN"};
  return kNames.at(static_cast<size_t>(method));
}

}  // namespace moiety::cpu
