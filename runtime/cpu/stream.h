#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>

#include "runtime/core/device.h"
#include "runtime/cpu/executor.h"

namespace moiety::cpu {

// Tests change these to act out a GPU on the CPU, and to shake out races.
struct Options {
  int threads = 1;
  const KernelTable* kernels = supported_kernel_tables().front();
  Bf16Method bf16 = supported_bf16_methods(*kernels).front();
  Sgemm sgemm = nullptr;
  Tiling tiling = kCpuTiling;
  std::function<void()> before_each_job = nullptr;
};

// A real worker thread, so that a missing wait is a race that ThreadSanitizer sees. A job that
// throws ends the program, as a fault on a GPU does.
class CpuStream final : public Stream {
 public:
  CpuStream(const Options& options, int threads);
  ~CpuStream() override;

  void enqueue(std::function<void()> job);
  // False while it has nothing to do or waits for another stream.
  bool busy() const { return busy_; }

  EventPtr record() override;
  void wait(const EventPtr& event) override;
  void fill_bytes(void* target, uint8_t value, int64_t bytes) override;
  void copy(void* target, const void* source, int64_t bytes) override;
  void upload(void* target, const void* host, int64_t bytes) override;
  void download(void* host, const void* source, int64_t bytes) override;
  void sort(const KeySort& job) override;
  void run_tasks(std::vector<int64_t> costs, Task task) override;
  int workers() const override { return all_threads_.size(); }

 private:
  void run_kernel(const Launch& launch) override;
  void run_gemm(const Gemm& product) override;
  void share_out(const std::vector<int64_t>& costs, const Task& task);
  void work();

  AllThreads all_threads_;
  std::function<void()> before_each_job_;
  std::mutex mutex_;
  std::condition_variable arrived_;
  std::deque<std::function<void()>> jobs_;  // an empty job stops the thread
  std::atomic<bool> busy_ = false;
  std::thread thread_;
};

}  // namespace moiety::cpu
