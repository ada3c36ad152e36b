#pragma once

#include <vector>

#include "runtime/cpu/kernel_table.h"

namespace moiety::cpu {

// One fp32 product, with a batch of 1.
using Sgemm = void (*)(const Gemm& product);

// Uses the threads that OpenMP gives the caller: all of them, or one inside a parallel region.
void onednn_sgemm(const Gemm& product);

// Does the work at once, on the calling thread and `threads - 1` of OpenMP's.
class ImmediateExecutor final : public Executor {
 public:
  ImmediateExecutor(const KernelTable& table, Sgemm sgemm, int threads)
      : table_(table), sgemm_(sgemm), threads_(threads) {}

  void fill_bytes(void* target, uint8_t value, int64_t bytes) override;
  void run_kernel(const Launch& launch) override;
  void run_gemm(const Gemm& product) override;

 private:
  void run_widened(const Gemm& product);
  Matrix widened(const Matrix& matrix, int64_t rows, int64_t width, bool with_contents,
                 std::vector<float>& buffer);

  const KernelTable& table_;
  Sgemm sgemm_;
  int threads_;
  std::vector<float> a_, b_, c_;
};

}  // namespace moiety::cpu
