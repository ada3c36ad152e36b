#include "runtime/cuda/block_product.h"
#include "runtime/cuda/check.h"
#include "runtime/cuda/lane_team.h"
#include "runtime/cuda/launch.h"
#include "runtime/kernels/all.h"

namespace moiety::cuda {
namespace {

struct DeviceWiring {
  int lane;
  int lanes;
  unsigned warp_mask;  // this team's threads within their warp
  float* warp_results;

  __device__ void sync() const {
    if (lanes > kWarpLanes) {
      __syncthreads();
    } else {
      __syncwarp(warp_mask);
    }
  }

  template <bool kExact>
  __device__ __forceinline__ void multiply(const Gemm& product) const {
    BlockProduct<kExact>::run(product);
  }

  __device__ float shuffle_xor(float value, int distance) const {
    return __shfl_xor_sync(warp_mask, value, distance);
  }

  // With a mask that it knows, the GPU need not match lanes first, or take a warp's teams in turn.
  __device__ float shuffle_xor_together(float value, int distance) const {
    return __shfl_xor_sync(~0U, value, distance);
  }
};

// threadIdx.x is the lane and threadIdx.y the team. kMostLanes threads fit with any number of
// registers, and with __launch_bounds__ the assembler spills some to fit one more block.
template <class Kernel, class Storage, bool kHolds = false>
__global__ void run_rows(const Kernel kernel, int64_t rows) {
  __shared__ float warp_results[2 * kMostWarps];
  const int64_t row = int64_t{blockIdx.x} * blockDim.y + threadIdx.y;
  if (row >= rows) return;
  const unsigned warp_mask = blockDim.x >= kWarpLanes
                                 ? ~0U
                                 : ((1U << blockDim.x) - 1)
                                       << (threadIdx.y * blockDim.x % kWarpLanes);
  const LaneTeam<Storage, DeviceWiring, kHolds> team{
      {static_cast<int>(threadIdx.x), static_cast<int>(blockDim.x), warp_mask, warp_results}};
  kernel(team, row);
}

template <class Kernel>
void start(const Launch& launch, cudaStream_t stream) {
  const BlockShape shape(launch.grid);
  require(shape.blocks <= INT32_MAX, "a launch of ", launch.grid.rows, " rows is too large");
  const auto kernel = launch.unpack<Kernel>();
  const DType storage = launch.grid.storage;
  auto entry = by_storage(storage, &run_rows<Kernel, float>, &run_rows<Kernel, BFloat16>);
  // As one function, the two would both take the registers of the one that needs more.
  if constexpr (requires { kernel.runs(); }) {
    if (shape.can_hold(kernel.runs()))
      entry =
          by_storage(storage, &run_rows<Kernel, float, true>, &run_rows<Kernel, BFloat16, true>);
  }
  entry<<<static_cast<unsigned>(shape.blocks), dim3(shape.lanes, shape.teams), 0, stream>>>(
      kernel, launch.grid.rows);
  check(cudaGetLastError(), "launching a kernel");
}

template <class... Kernels>
void start_from(kernels::TypeList<Kernels...> /*list*/, const Launch& launch, cudaStream_t stream) {
  using Starter = void (*)(const Launch&, cudaStream_t);
  static constexpr Starter kStarters[] = {&start<Kernels>...};
  kStarters[launch.kernel](launch, stream);
}

bool lacks_code(cudaError_t status) {
  return status == cudaErrorNoKernelImageForDevice || status == cudaErrorInvalidDeviceFunction ||
         status == cudaErrorUnsupportedPtxVersion || status == cudaErrorInvalidPtx ||
         status == cudaErrorJitCompilerNotFound || status == cudaErrorJitCompilationDisabled;
}

}  // namespace

// Only the driver knows which machine code suits a GPU, and whether it can compile this PTX.
void require_kernels_for(const cudaDeviceProp& gpu) {
  cudaFuncAttributes attributes{};
  const cudaError_t status = cudaFuncGetAttributes(&attributes, run_rows<kernels::Add, float>);
  if (lacks_code(status)) {
    fail("this moiety has no code that ", gpu.name, " (compute capability ", gpu.major, ".",
         gpu.minor, ") can run: ", cudaGetErrorString(status),
         ". Build it again, with a CUDA toolkit that knows this GPU: tools/setup "
         "-DCMAKE_CUDA_ARCHITECTURES=",
         gpu.major, gpu.minor);
  }
  check(status, "loading the kernels");
}

void launch_kernel(const Launch& launch, cudaStream_t stream) {
  start_from(kernels::List{}, launch, stream);
}

}  // namespace moiety::cuda
