#include "runtime/cuda/device.h"

#include "runtime/cuda/check.h"
#include "runtime/cuda/cudnn_attention.h"
#include "runtime/cuda/launch.h"
#include "runtime/cuda/versions.h"

namespace moiety::cuda {
namespace {

// CUDA loads a kernel at its first launch, which fails if the pool has left it no memory. This is
// 512 MiB for that, and the workspaces that streams make at their first GEMM.
constexpr int64_t kLateLibraryBytes = 704 << 20;

cudaDeviceProp select_gpu(int index) {
  check(cudaSetDevice(index), "selecting a GPU");
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, index), "reading a GPU's properties");
  if (properties.major < 8) {
    fail(properties.name, " has compute capability ", properties.major, ".", properties.minor,
         "; moiety needs 8.0 (Ampere) or later. Set device=CPU to run without it");
  }
  require_kernels_for(properties);
  // By default a waiting thread spins, on a core that NCCL's proxy and the data feed may need.
  check(cudaSetDeviceFlags(cudaDeviceScheduleBlockingSync), "choosing how to wait");
  return properties;
}

}  // namespace

Availability find_gpus() {
  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  if (status != cudaSuccess) return {0, cudaGetErrorString(status)};
  return {count, count == 0 ? "CUDA lists no GPU" : ""};
}

// Communication is urgent so that its small kernels do not queue behind a large GEMM's blocks.
CudaDevice::CudaDevice(int index, const FastPaths& paths)
    : Device(pin_memory),
      index_(index),
      properties_(select_gpu(index)),
      paths_(paths),
      compute_(false, gemm_kernels()),
      lanes_{CudaStream(true), CudaStream(true), CudaStream(true), CudaStream(true)},
      copying_(false) {
  tiling_.grouped_gemm = compute_.grouped_kernel() != GroupedKernel::kNone;
  tiling_.fused_gemm = compute_.grouped_kernel() == GroupedKernel::kHopper;
  if (on_new_device != nullptr) on_new_device(*this);
}

CudaDevice::~CudaDevice() { pool().trim(); }

GemmKernels CudaDevice::gemm_kernels() const {
  const Libraries libraries = loaded_libraries();
  // Before cuBLAS 13.3, a kernel can be wrong beside another that uses Tensor Memory (NVIDIA's
  // fault 5807900).
  return {.grouped = paths_.grouping(capability(), libraries).kernel,
          .side_by_side = !has_tensor_memory(capability()) || libraries.cublas >= 130300,
          .multiprocessors = properties_.multiProcessorCount};
}

FusedAttention* CudaDevice::fused_attention() {
#ifdef MOIETY_WITH_CUDNN
  if (!attention_ && paths_.attention_obstacle(kBuiltLibraries).empty()) {
    attention_ = make_cudnn_attention(compute_.handle(), paths_.attention_limits(capability()));
  }
#endif
  return attention_.get();
}

void CudaDevice::bind_thread() { check(cudaSetDevice(index_), "selecting a GPU"); }

void CudaDevice::download_settled(void* host, const void* source, int64_t bytes) {
  bind_thread();
  check(cudaMemcpyAsync(host, source, bytes, cudaMemcpyDefault, reading_.get()), "copying memory");
  check(cudaStreamSynchronize(reading_.get()), "copying to the host");
}

std::string CudaDevice::description() const { return properties_.name; }

std::string CudaDevice::identity() const {
  return {properties_.uuid.bytes, sizeof properties_.uuid.bytes};
}

int64_t CudaDevice::memory_bytes() const {
  return static_cast<int64_t>(properties_.totalGlobalMem);
}

int64_t CudaDevice::free_bytes() const {
  size_t free = 0;
  size_t total = 0;
  check(cudaMemGetInfo(&free, &total), "asking for free memory");
  return larger(0, static_cast<int64_t>(free) - kLateLibraryBytes);
}

std::byte* CudaDevice::reserve(int64_t bytes) {
  if (bytes > free_bytes()) return nullptr;
  void* segment = nullptr;
  return found_room(cudaMalloc(&segment, bytes)) ? static_cast<std::byte*>(segment) : nullptr;
}

// This runs in the destructor too. A fault in queued work persists, and the next call reports it.
void CudaDevice::unreserve(std::byte* segment, int64_t /*bytes*/) {
  cudaDeviceSynchronize();
  cudaFree(segment);
}

}  // namespace moiety::cuda
