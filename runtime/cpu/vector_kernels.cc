// Compiled once for each instruction set, with MOIETY_KERNEL_TABLE naming the result.
#include "runtime/cpu/kernel_table.h"
#include "runtime/cpu/vector_gemm.h"
#include "runtime/kernels/all.h"

namespace moiety::cpu {

__attribute__((noinline)) void HWY_NAMESPACE::multiply_in_kernel(const Gemm& product,
                                                                 float* workspace) {
  multiply(product, Bf16Method::kWidened, workspace);
}

namespace {

static_assert(HWY_TARGET == MOIETY_HIGHWAY_TARGET, "the compiler flags do not select this target");

template <class Kernel, class Storage>
__attribute__((flatten)) void run_as(const Launch& launch, Range rows, float* workspace) {
  const auto kernel = launch.unpack<Kernel>();
  const HWY_NAMESPACE::VectorTeam<Storage> team{workspace};
  for (int64_t row = rows.begin; row < rows.end; ++row) kernel(team, row);
}

template <class Kernel>
void run_rows(const Launch& launch, Range rows, float* workspace) {
  if (by_storage(launch.grid.storage, false, true)) {
    run_as<Kernel, BFloat16>(launch, rows, workspace);
  } else {
    run_as<Kernel, float>(launch, rows, workspace);
  }
}

template <class... Kernels>
consteval KernelTable make_table(kernels::TypeList<Kernels...> /*list*/) {
  return {HWY_ARCH_ARM             ? "NEON"
          : HWY_TARGET == HWY_AVX2 ? "AVX2"
                                   : "AVX-512",
          {&run_rows<Kernels>...},
          HWY_NAMESPACE::multiply};
}

}  // namespace

constinit const KernelTable MOIETY_KERNEL_TABLE = make_table(kernels::List{});

}  // namespace moiety::cpu
