#include <bit>
#include <cub/device/device_radix_sort.cuh>

#include "runtime/core/pool.h"
#include "runtime/cuda/check.h"
#include "runtime/cuda/launch.h"

namespace moiety::cuda {
namespace {

__global__ void number(int32_t* indices, int64_t count) {
  const int64_t index = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (index < count) indices[index] = static_cast<int32_t>(index);
}

// The workspace starts with the unsorted indices.
int64_t index_bytes(const KeySort& job) {
  return round_up(job.count * size_of(DType::kI32), Pool::kAlignment);
}

// Sorts only the bits that `groups` needs. In those, -1 is larger than any real key.
void radix_sort(const KeySort& job, const int32_t* indices, void* scratch, size_t& scratch_bytes,
                cudaStream_t stream) {
  check(cub::DeviceRadixSort::SortPairs(
            scratch, scratch_bytes, reinterpret_cast<const uint32_t*>(job.keys),
            reinterpret_cast<uint32_t*>(job.sorted_keys), indices, job.order,
            static_cast<int>(job.count), 0,
            static_cast<int>(std::bit_width(static_cast<uint32_t>(job.groups))), stream),
        "sorting");
}

size_t scratch_bytes(const KeySort& job) {
  size_t bytes = 0;
  radix_sort(job, nullptr, nullptr, bytes, nullptr);
  return bytes;
}

}  // namespace

int64_t sort_workspace_bytes(const KeySort& job) {
  return index_bytes(job) + static_cast<int64_t>(scratch_bytes(job));
}

void launch_sort(const KeySort& job, std::byte* workspace, cudaStream_t stream) {
  constexpr int kThreads = 256;
  auto* indices = reinterpret_cast<int32_t*>(workspace);
  number<<<static_cast<unsigned>(divide_up(job.count, kThreads)), kThreads, 0, stream>>>(indices,
                                                                                         job.count);
  check(cudaGetLastError(), "numbering rows to sort");
  size_t bytes = scratch_bytes(job);
  radix_sort(job, indices, workspace + index_bytes(job), bytes, stream);
}

}  // namespace moiety::cuda
