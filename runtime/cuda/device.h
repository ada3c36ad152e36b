#pragma once

#include "runtime/core/fused_attention.h"
#include "runtime/cuda/fast_paths.h"
#include "runtime/cuda/stream.h"

namespace moiety::cuda {

struct Availability {
  int gpus = 0;
  std::string problem;  // why there are none
};

// Safe to call without a driver.
Availability find_gpus();

// Makes its GPU the calling thread's current one. Calls must come from that thread.
class CudaDevice : public Device {
 public:
  explicit CudaDevice(int index, const FastPaths& paths = {});
  ~CudaDevice() override;

  std::string description() const override;
  // The same for two processes exactly if they use the same GPU.
  std::string identity() const;
  // The compute capability, times 10.
  int capability() const { return 10 * properties_.major + properties_.minor; }
  int64_t memory_bytes() const override;
  int64_t free_bytes() const override;
  const Tiling& tiling() const override { return tiling_; }
  CudaStream& compute() override { return compute_; }
  CudaStream& communication() override { return lanes_.front(); }
  CudaStream& lane(Lane which) override { return lanes_.at(static_cast<size_t>(which)); }
  CudaStream& copying() override { return copying_; }
  FusedAttention* fused_attention() override;
  void bind_thread() override;
  void download_settled(void* host, const void* source, int64_t bytes) override;

 private:
  GemmKernels gemm_kernels() const;
  std::byte* reserve(int64_t bytes) final;
  void unreserve(std::byte* segment, int64_t bytes) final;

  int index_;
  cudaDeviceProp properties_;
  FastPaths paths_;
  Tiling tiling_ = kGpuTiling;
  CudaStream compute_;
  std::array<CudaStream, kLanes.size()> lanes_;
  CudaStream copying_;
  OwnedStream reading_ = make_stream(false);
  std::unique_ptr<FusedAttention> attention_;  // made at its first use
};

// For a checker of memory and streams, such as the tests' stand-in for a GPU.
inline void (*on_new_device)(CudaDevice& device) = nullptr;

}  // namespace moiety::cuda
