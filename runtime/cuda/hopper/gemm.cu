#include "runtime/cuda/hopper_gemm.h"

#include <cutlass/arch/reg_reconfig.h>

#include <algorithm>
#include <array>
#include <cute/arch/cluster_sm90.hpp>
#include <cutlass/cuda_host_adapter.hpp>

#include "runtime/cuda/check.h"
#include "runtime/cuda/hopper/load.h"
#include "runtime/cuda/hopper/multiply.h"
#include "runtime/cuda/hopper/store.h"

namespace moiety::cuda {
namespace hopper {
namespace {

constexpr int kThreads = 3 * kWarpgroup;

template <Form kForm>
__global__ void __cluster_dims__(kClusterSize, 1, 1) __launch_bounds__(kThreads, 1)
    grouped_gemm(const __grid_constant__ Problem problem) {
  extern __shared__ __align__(1024) std::byte memory[];
  auto& shared = *reinterpret_cast<Shared<kForm>*>(memory);
  if (threadIdx.x == 0) {
    const int gatherers = problem.gather.order == nullptr ? 0 : 32 * kLoadWarps;
    for (auto& barrier : shared.stage_full) barrier.init(1 + gatherers);
    for (auto& barrier : shared.stage_free) barrier.init(kClusterSize * kMmaWarps);
    shared.piece_full.init(kMmaWarps);
    shared.piece_free.init(kStoreWarps);
    cutlass::arch::fence_barrier_init();
  }
  cute::cluster_sync();

  // A thread of each warpgroup has 168 registers at first.
  constexpr int kToMultiply = Traits<kForm>::kSumsRows ? 208 : 184;
  if (warp() < kMmaWarps) {
    cutlass::arch::warpgroup_reg_alloc<kToMultiply>();
    Multiplier<kForm>(shared).run(problem.thin);
  } else {
    cutlass::arch::warpgroup_reg_dealloc<3 * 168 - 2 * kToMultiply>();
    if (warp() < kMmaWarps + kLoadWarps) {
      Loader<kForm>(problem, shared).run();
    } else {
      Storer<kForm>(problem, shared).run();
    }
  }
  __syncwarp();
  cute::cluster_sync();  // the other block may still signal this one
}

// The strides are those of the last three axes.
CUtensorMap tensor_map(const void* start, const std::array<int64_t, 4>& sizes,
                       const std::array<int64_t, 3>& strides) {
  std::array<cuuint64_t, 4> extents{};
  std::array<cuuint64_t, 3> stride_bytes{};
  std::ranges::copy(sizes, extents.begin());
  std::ranges::transform(strides, stride_bytes.begin(),
                         [](int64_t stride) { return stride * sizeof(BFloat16); });
  const std::array<cuuint32_t, 4> box{kBox, kBox, 1, 1};
  const std::array<cuuint32_t, 4> steps{1, 1, 1, 1};
  CUtensorMap map{};
  const CUresult status = CUTLASS_CUDA_DRIVER_WRAPPER_CALL(cuTensorMapEncodeTiled)(
      &map, CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, 4, const_cast<void*>(start), extents.data(),
      stride_bytes.data(), box.data(), steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE,
      CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
      CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    fail("the driver refused a tensor map for the grouped GEMM, with error ", status,
         ". Set gpu.grouped_gemm=false to run without it");
  }
  return map;
}

// A stride cannot be negative, but 2³⁴ · kRaggedRows vanishes from a 64-bit address.
CUtensorMap map_of_rows(const Matrix& matrix, int64_t columns) {
  constexpr int64_t kAny = 0x7fff0000;
  return tensor_map(matrix.data, {columns, kRaggedRows, kAny, kAny},
                    {matrix.stride, (int64_t{1} << 34) - matrix.stride, matrix.stride});
}

CUtensorMap map_of_weights(const Gemm& whole, int64_t groups) {
  const auto [rows, columns] =
      whole.b.transposed ? std::pair(whole.n, whole.k) : std::pair(whole.k, whole.n);
  return tensor_map(whole.b.matrix.data, {columns, rows, groups, 1},
                    {whole.b.matrix.stride, rows * columns, groups * rows * columns});
}

template <Form kForm>
void launch(const GroupedGemm& product, const SwiGluEpilogue& swiglu, int multiprocessors,
            cudaStream_t stream) {
  constexpr bool kSumsRows = Traits<kForm>::kSumsRows;
  Gemm whole = product.whole;
  if (kForm == Form::kTransposedGradient) {
    std::swap(whole.a, whole.b);
    std::swap(whole.a.transposed, whole.b.transposed);
    std::swap(whole.m, whole.n);
  }
  require(whole.b.order == nullptr && product.groups.begin == 0,
          "grouped gemm: only one operand can be gathered, and all groups are taken");

  Problem problem{
      .a = {},
      .b = kSumsRows ? map_of_rows(whole.b.matrix, whole.n)
                     : map_of_weights(whole, product.groups.end),
      .gather = {static_cast<const uint4*>(whole.a.matrix.data),
                 static_cast<uint32_t>(whole.a.matrix.stride / 8), whole.a.order,
                 static_cast<uint32_t>(whole.a.top_k)},
      .groups =
          groups_of(whole, product.starts, static_cast<int>(product.groups.end), product.first_row),
      .n = static_cast<int>(swiglu.pass == SwiGluEpilogue::Pass::kForward ? whole.n / 2 : whole.n),
      .k = kSumsRows ? 0 : static_cast<int>(whole.k),
      .c = whole.c.matrix,
      .accumulate = whole.accumulate,
      .thin = whole.n <= kBox && swiglu.pass != SwiGluEpilogue::Pass::kForward,
      .swiglu = swiglu};
  if (whole.a.order == nullptr)
    problem.a = map_of_rows(whole.a.matrix, kSumsRows ? whole.m : whole.k);

  constexpr int kSharedBytes = sizeof(Shared<kForm>);
  check(cudaFuncSetAttribute(grouped_gemm<kForm>, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             kSharedBytes),
        "asking for a grouped GEMM's shared memory");

  grouped_gemm<kForm><<<blocks_on(multiprocessors), kThreads, kSharedBytes, stream>>>(problem);
  check(cudaGetLastError(), "launching a grouped GEMM");
}

}  // namespace
}  // namespace hopper

void launch_hopper_gemm(const GroupedGemm& product, const SwiGluEpilogue& swiglu,
                        int multiprocessors, cudaStream_t stream) {
  using hopper::Form;
  using hopper::launch;
  const Gemm& whole = product.whole;
  if (!whole.a.transposed) {
    const auto run = whole.b.transposed ? launch<Form::kForward> : launch<Form::kInputGradient>;
    run(product, swiglu, multiprocessors, stream);
    return;
  }
  require(whole.accumulate && !whole.b.transposed && whole.c.matrix.dtype == DType::kF32,
          "grouped gemm: no kernel is built for this product");
  const bool swaps =
      whole.a.order == nullptr && (whole.b.order != nullptr || whole.m <= hopper::kBox);
  const auto run = swaps ? launch<Form::kTransposedGradient> : launch<Form::kWeightGradient>;
  run(product, swiglu, multiprocessors, stream);
}

}  // namespace moiety::cuda
