// Executors that do their work at once, on the threads of a stream.
#pragma once

#include <memory>
#include <vector>

#include "runtime/cpu/kernel_table.h"

namespace moiety::cpu {

// One fp32 product of plain operands, with a batch of 1, on the calling thread. Checks and tests
// put one in the place of the back end's own.
using Sgemm = void (*)(const Gemm& product);

struct Arithmetic {
  const KernelTable& table;
  Bf16Method bf16;
  Sgemm sgemm;  // may be null
};

class OneThread final : public Executor {
 public:
  explicit OneThread(const Arithmetic& arithmetic);

  void fill_bytes(void* target, uint8_t value, int64_t bytes) override;
  void run_kernel(const Launch& launch) override { run_rows(launch, {0, launch.grid.rows}); }
  void run_gemm(const Gemm& product) override;

  void run_rows(const Launch& launch, Range rows) const {
    arithmetic_.table.runners.at(launch.kernel)(launch, rows, workspace_.get());
  }

 private:
  void multiply(const Gemm& product);
  void multiply_and_narrow(const Gemm& product);
  Operand staged(const Operand& operand, int64_t rows, int64_t columns, std::vector<float>& buffer);

  Arithmetic arithmetic_;
  std::shared_ptr<float> workspace_;
  std::vector<float> a_, b_, c_;
};

// Splits each call over the calling thread and OpenMP's.
class AllThreads final : public Executor {
 public:
  AllThreads(const Arithmetic& arithmetic, int threads);

  int size() const { return static_cast<int>(threads_.size()); }
  OneThread& thread(int index) { return threads_[index]; }

  void copy(void* target, const void* source, int64_t bytes);

  void fill_bytes(void* target, uint8_t value, int64_t bytes) override;
  void run_kernel(const Launch& launch) override;
  void run_gemm(const Gemm& product) override;

 private:
  // Calls run(thread, part, parts) for as many parts as `work` is worth.
  void split(int64_t work, int64_t most_parts, const auto& run);

  std::vector<OneThread> threads_;
};

}  // namespace moiety::cpu
