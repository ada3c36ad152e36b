#include "runtime/cuda/stream.h"

#include "runtime/core/tensor.h"
#include "runtime/cuda/check.h"
#include "runtime/cuda/launch.h"

namespace moiety::cuda {
namespace {

class CudaEvent final : public Event {
 public:
  explicit CudaEvent(cudaStream_t stream) {
    check(cudaEventCreate(&handle_), "creating an event");
    check(cudaEventRecord(handle_, stream), "recording an event");
  }
  // CUDA keeps the event for any stream that still waits for it.
  ~CudaEvent() override { cudaEventDestroy(handle_); }
  CudaEvent(const CudaEvent&) = delete;
  CudaEvent& operator=(const CudaEvent&) = delete;

  static cudaEvent_t handle_of(const Event& event) {
    return dynamic_cast<const CudaEvent&>(event).handle_;
  }

  void synchronize() const override { check(cudaEventSynchronize(handle_), "running queued work"); }

  double seconds_since(const Event& earlier) const override {
    float milliseconds = 0;
    check(cudaEventElapsedTime(&milliseconds, handle_of(earlier), handle_), "reading a timer");
    return milliseconds / 1000.0;
  }

 private:
  cudaEvent_t handle_ = nullptr;
};

}  // namespace

CudaStream::CudaStream(Device& device, bool urgent) : device_(device) {
  int lowest = 0;
  int highest = 0;
  check(cudaDeviceGetStreamPriorityRange(&lowest, &highest), "reading stream priorities");
  check(cudaStreamCreateWithPriority(&handle_, cudaStreamNonBlocking, urgent ? highest : lowest),
        "creating a stream");
}

CudaStream::~CudaStream() { cudaStreamDestroy(handle_); }

EventPtr CudaStream::record() { return std::make_shared<CudaEvent>(handle_); }

void CudaStream::wait(const EventPtr& event) {
  check(cudaStreamWaitEvent(handle_, CudaEvent::handle_of(*event), 0), "ordering two streams");
}

void CudaStream::fill_bytes(void* target, uint8_t value, int64_t bytes) {
  if (bytes > 0) check(cudaMemsetAsync(target, value, bytes, handle_), "filling memory");
}

void CudaStream::transfer(void* target, const void* source, int64_t bytes, cudaMemcpyKind kind) {
  if (bytes > 0) check(cudaMemcpyAsync(target, source, bytes, kind, handle_), "copying memory");
}

void CudaStream::copy(void* target, const void* source, int64_t bytes) {
  transfer(target, source, bytes, cudaMemcpyDeviceToDevice);
}

// CUDA stages pageable memory before it returns.
void CudaStream::upload(void* target, const void* host, int64_t bytes) {
  transfer(target, host, bytes, cudaMemcpyHostToDevice);
}

void CudaStream::download(void* host, const void* source, int64_t bytes) {
  transfer(host, source, bytes, cudaMemcpyDeviceToHost);
  synchronize();
}

void CudaStream::sort(const KeySort& job) {
  require(this == &device_.compute(), "sort: its workspace is ordered by the compute stream");
  if (job.count == 0) return;
  const Tensor workspace(device_, DType::kI32,
                         {divide_up(sort_workspace_bytes(job), size_of(DType::kI32))});
  launch_sort(job, workspace.raw(), handle_);
}

void CudaStream::run_kernel(const Launch& launch) { launch_kernel(launch, handle_); }

void CudaStream::run_gemm(const Gemm& product) {
  if (!blas_) blas_.emplace();
  blas_->gemm(product, handle_);
}

}  // namespace moiety::cuda
