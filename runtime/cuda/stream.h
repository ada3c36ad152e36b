#pragma once

#include <optional>

#include "runtime/core/device.h"
#include "runtime/cuda/blas.h"

namespace moiety::cuda {

class CudaStream final : public Stream {
 public:
  CudaStream(Device& device, bool urgent);
  ~CudaStream() override;
  CudaStream(const CudaStream&) = delete;
  CudaStream& operator=(const CudaStream&) = delete;

  cudaStream_t handle() const { return handle_; }

  EventPtr record() override;
  void wait(const EventPtr& event) override;
  void fill_bytes(void* target, uint8_t value, int64_t bytes) override;
  void copy(void* target, const void* source, int64_t bytes) override;
  void upload(void* target, const void* host, int64_t bytes) override;
  void download(void* host, const void* source, int64_t bytes) override;
  void sort(const KeySort& job) override;

 private:
  void run_kernel(const Launch& launch) override;
  void run_gemm(const Gemm& product) override;
  void transfer(void* target, const void* source, int64_t bytes, cudaMemcpyKind kind);

  Device& device_;
  cudaStream_t handle_ = nullptr;
  std::optional<Blas> blas_;
};

}  // namespace moiety::cuda
