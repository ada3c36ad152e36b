#include "runtime/cuda/device.h"

#include "runtime/cuda/check.h"

namespace moiety::cuda {
namespace {

cudaDeviceProp select_gpu(int index) {
  check(cudaSetDevice(index), "selecting a GPU");
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, index), "reading a GPU's properties");
  if (properties.major < 8) {
    fail(properties.name, " has compute capability ", properties.major, ".", properties.minor,
         "; moiety needs 8.0 (Ampere) or later. Set device=CPU to run without it");
  }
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
CudaDevice::CudaDevice(int index)
    : properties_(select_gpu(index)), compute_(*this, false), communication_(*this, true) {}

CudaDevice::~CudaDevice() { pool().trim(); }

std::string CudaDevice::description() const { return properties_.name; }

std::string CudaDevice::identity() const {
  return {properties_.uuid.bytes, sizeof properties_.uuid.bytes};
}

int64_t CudaDevice::memory_bytes() const {
  return static_cast<int64_t>(properties_.totalGlobalMem);
}

std::byte* CudaDevice::reserve(int64_t bytes) {
  void* segment = nullptr;
  const cudaError_t status = cudaMalloc(&segment, bytes);
  if (status == cudaErrorMemoryAllocation) {
    cudaGetLastError();  // or the next launch would be blamed for it
    return nullptr;
  }
  check(status, "allocating memory");
  return static_cast<std::byte*>(segment);
}

// This runs in the destructor too. A fault in queued work persists, and the next call reports it.
void CudaDevice::unreserve(std::byte* segment, int64_t /*bytes*/) {
  cudaDeviceSynchronize();
  cudaFree(segment);
}

}  // namespace moiety::cuda
