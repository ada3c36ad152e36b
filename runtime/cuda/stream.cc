#include "runtime/cuda/stream.h"

#include <nvtx3/nvToolsExt.h>

#include <iostream>
#include <utility>

#include "runtime/cuda/ampere_gemm.h"
#include "runtime/cuda/check.h"
#include "runtime/cuda/hopper_gemm.h"
#include "runtime/cuda/launch.h"

namespace moiety::cuda {
namespace {

constexpr size_t kPinnedBytes = 64 << 20;
constexpr int64_t kBounceBytes = 4 << 20;
constexpr size_t kSideStreams = 4;

// CUDA tells from an address which side it is on.
void queue_copy(void* target, const void* source, int64_t bytes, cudaStream_t stream) {
  check(cudaMemcpyAsync(target, source, bytes, cudaMemcpyDefault, stream), "copying memory");
}

}  // namespace

CudaStream::CudaStream(bool urgent, const GemmKernels& kernels)
    : kernels_(kernels), handle_(make_stream(urgent)) {
  add_listener(*this);
}

void CudaStream::open(const char* name) { nvtxRangePushA(name); }
void CudaStream::close() { nvtxRangePop(); }

EventPtr CudaStream::record() { return std::make_shared<CudaEvent>(handle(), true); }

void CudaStream::wait(const EventPtr& event) {
  dynamic_cast<const CudaEvent&>(*event).precede(handle());
}

void CudaStream::fill_bytes(void* target, uint8_t value, int64_t bytes) {
  declare(moving(bytes));
  if (bytes > 0) check(cudaMemsetAsync(target, value, bytes, handle()), "filling memory");
}

void CudaStream::copy(void* target, const void* source, int64_t bytes) {
  if (bytes == 0) return;
  declare(moving(2 * bytes));
  if (is_pinned(target) && is_pinned(source)) {
    copy_through_device(target, source, bytes);
  } else {
    queue_copy(target, source, bytes, handle());
  }
}

// CUDA's own copy from host to host blocks the host, even between pinned memory.
void CudaStream::copy_through_device(void* target, const void* source, int64_t bytes) {
  if (!bounce_) bounce_ = make_workspace(kBounceBytes);
  for (int64_t done = 0; done < bytes; done += kBounceBytes) {
    const int64_t piece = smaller(bytes - done, kBounceBytes);
    queue_copy(bounce_.get(), static_cast<const std::byte*>(source) + done, piece, handle());
    queue_copy(static_cast<std::byte*>(target) + done, bounce_.get(), piece, handle());
  }
}

void CudaStream::upload(void* target, const void* host, int64_t bytes) {
  if (!staging_) {
    pinned_ = pin_memory(kPinnedBytes);
    if (!pinned_) fail("cannot pin ", kPinnedBytes >> 20, " MiB of host memory for the GPU");
    staging_.emplace(*this, std::span(static_cast<std::byte*>(pinned_.get()), kPinnedBytes));
  }
  staging_->upload(target, host, bytes);
}

// A copy to pageable memory blocks inside CUDA, so the long wait is taken first, on an event.
void CudaStream::download(void* host, const void* source, int64_t bytes) {
  synchronize();
  copy(host, source, bytes);
  check(cudaStreamSynchronize(handle()), "copying to the host");
}

void CudaStream::sort(const KeySort& job) {
  if (job.count > 0) launch_sort(job, job.workspace, handle());
}

int64_t CudaStream::sort_workspace_bytes(const KeySort& job) const {
  return job.count > 0 ? cuda::sort_workspace_bytes(job) : 0;
}

void CudaStream::run_kernel(const Launch& launch) { launch_kernel(launch, handle()); }

int CudaStream::multiprocessors_less(int spared) const {
  return std::max(1, kernels_.multiprocessors - spared);
}

int CudaStream::blas_multiprocessors() const {
  return spared_in_cublas_ > 0 ? multiprocessors_less(spared_in_cublas_) : 0;
}

void CudaStream::run_gemm(const Gemm& product) {
  if (!blas_) blas_.emplace();
  blas_->gemm(product, handle(), blas_multiprocessors());
}

// One expert's product seldom fills the GPU's last wave of blocks; its neighbours' can.
void CudaStream::run_gemms(const std::vector<Gemm>& products) {
  if (sides_.empty()) sides_ = std::vector<SideStream>(kernels_.side_by_side ? kSideStreams : 1);
  const auto used = std::span(sides_).first(std::min(sides_.size(), products.size()));
  const CudaEvent inputs_ready(handle(), false);
  for (const SideStream& side : used) inputs_ready.precede(side.stream.get());
  for (size_t index = 0; index < products.size(); ++index) {
    SideStream& side = used[index % used.size()];
    side.blas.gemm(products[index], side.stream.get(), blas_multiprocessors());
  }
  for (const SideStream& side : used) CudaEvent(side.stream.get(), false).precede(handle());
}

bool CudaStream::try_cublas_groups(const Gemm& whole, const GroupTable& table) {
  if (!blas_) blas_.emplace();
  if (blas_->try_grouped_gemm(whole, table, handle(), blas_multiprocessors())) return true;
  const std::string refusal = concat("cuBLASLt has no grouped GEMM for ", table.groups,
                                     " experts and ", whole.m, " x ", whole.n, " x ", whole.k);
  if (!kBuiltLibraries.cutlass) {
    fail(refusal, ", and this moiety was built without CUTLASS. Set gpu.grouped_gemm=false");
  }
  if (!std::exchange(told_of_refusal_, true)) {
    std::cerr << concat("note: ", refusal, ". Such products take CUTLASS's, which is slower\n");
  }
  return false;
}

void CudaStream::run_group_table(const Gemm& whole, const GroupTable& table) {
  require(
      kernels_.grouped == GroupedKernel::kCublasLt || kernels_.grouped == GroupedKernel::kAmpere,
      "this stream has no grouped GEMM that reads a table");
  if (kernels_.grouped == GroupedKernel::kCublasLt && try_cublas_groups(whole, table)) return;
#ifdef MOIETY_WITH_CUTLASS
  launch_ampere_gemm(whole, table, handle());
#endif
}

void CudaStream::run_fused_gemm([[maybe_unused]] const GroupedGemm& product,
                                [[maybe_unused]] const SwiGluEpilogue& swiglu) {
  require(kernels_.grouped == GroupedKernel::kHopper, "this stream has no fused grouped GEMM");
#ifdef MOIETY_WITH_HOPPER_GEMM
  launch_hopper_gemm(product, swiglu, multiprocessors_less(spared_in_grouped_gemm_), handle());
#endif
}

}  // namespace moiety::cuda
