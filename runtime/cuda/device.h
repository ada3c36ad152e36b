#pragma once

#include "runtime/cuda/stream.h"

namespace moiety::cuda {

struct Availability {
  int gpus = 0;
  std::string problem;  // why there are none
};

// Safe to call without a driver.
Availability find_gpus();

// Makes its GPU the calling thread's current one. All calls must come from that thread.
class CudaDevice : public Device {
 public:
  explicit CudaDevice(int index);
  ~CudaDevice() override;

  std::string description() const override;
  // The same for two processes exactly if they use the same GPU.
  std::string identity() const;
  int64_t memory_bytes() const override;
  const Tiling& tiling() const override { return kGpuTiling; }
  CudaStream& compute() override { return compute_; }
  CudaStream& communication() override { return communication_; }

 private:
  std::byte* reserve(int64_t bytes) final;
  void unreserve(std::byte* segment, int64_t bytes) final;

  cudaDeviceProp properties_;
  CudaStream compute_;
  CudaStream communication_;
};

}  // namespace moiety::cuda
