#pragma once

#include <optional>

#include "runtime/core/device.h"
#include "runtime/core/staging.h"
#include "runtime/cuda/blas.h"
#include "runtime/cuda/grouped_kernels.h"

namespace moiety::cuda {

// How a stream multiplies.
struct GemmKernels {
  GroupedKernel grouped = GroupedKernel::kNone;
  bool side_by_side = false;  // whether several of cuBLASLt's may run at once
  int multiprocessors = 0;    // of the GPU
};

// Every Interval on it is also an NVTX range.
class CudaStream final : public Stream, private IntervalListener {
 public:
  explicit CudaStream(bool urgent, const GemmKernels& kernels = {});
  CudaStream(const CudaStream&) = delete;
  CudaStream& operator=(const CudaStream&) = delete;

  cudaStream_t handle() const { return handle_.get(); }
  GroupedKernel grouped_kernel() const { return kernels_.grouped; }
  // Most GEMM kernels deal their tiles out in advance, so a block that had to wait for another
  // kernel's multiprocessor would double their time. These say how many to leave to NCCL. The count
  // changes cuBLASLt's last bits, but not those of Hopper's grouped GEMM.
  void spare_in_cublas(int count) { spared_in_cublas_ = count; }
  void spare_in_grouped_gemm(int count) { spared_in_grouped_gemm_ = count; }

  EventPtr record() override;
  void wait(const EventPtr& event) override;
  void fill_bytes(void* target, uint8_t value, int64_t bytes) override;
  void copy(void* target, const void* source, int64_t bytes) override;
  void upload(void* target, const void* host, int64_t bytes) override;
  void download(void* host, const void* source, int64_t bytes) override;
  void sort(const KeySort& job) override;
  int64_t sort_workspace_bytes(const KeySort& job) const override;

 private:
  // Its own workspace keeps cuBLASLt's results the same whatever runs beside it.
  struct SideStream {
    OwnedStream stream = make_stream(false);
    Blas blas;
  };

  void copy_through_device(void* target, const void* source, int64_t bytes);
  int multiprocessors_less(int spared) const;
  int blas_multiprocessors() const;
  bool try_cublas_groups(const Gemm& whole, const GroupTable& table);

  void open(const char* name) override;
  void close() override;
  void run_kernel(const Launch& launch) override;
  void run_gemm(const Gemm& product) override;
  void run_gemms(const std::vector<Gemm>& products) override;
  void run_group_table(const Gemm& whole, const GroupTable& table) override;
  void run_fused_gemm(const GroupedGemm& product, const SwiGluEpilogue& swiglu) override;

  GemmKernels kernels_;
  int spared_in_cublas_ = 0, spared_in_grouped_gemm_ = 0;
  bool told_of_refusal_ = false;
  OwnedStream handle_;
  // These are made at their first use.
  std::optional<Blas> blas_;
  std::vector<SideStream> sides_;
  OwnedMemory bounce_{nullptr, cudaFree};
  std::shared_ptr<void> pinned_;
  std::optional<Staging> staging_;
};

}  // namespace moiety::cuda
