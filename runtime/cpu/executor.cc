#include "runtime/cpu/executor.h"

#include <oneapi/dnnl/dnnl.h>

#include "runtime/core/error.h"
#include "runtime/kernels/elementwise.h"

namespace moiety::cpu {
namespace {

// Below this, waking the other threads costs more than it saves.
constexpr int64_t kSmallestSharedLaunch = 8192;

}  // namespace

void onednn_sgemm(const Gemm& product) {
  const auto& [m, n, k, a, b, c, accumulate, batch] = product;
  const dnnl_status_t status =
      dnnl_sgemm(a.transposed ? 'T' : 'N', b.transposed ? 'T' : 'N', m, n, k, 1,
                 a.matrix.fp32_row(0), a.matrix.stride, b.matrix.fp32_row(0), b.matrix.stride,
                 accumulate ? 1 : 0, c.matrix.fp32_row(0), c.matrix.stride);
  if (status != dnnl_success) fail("oneDNN's GEMM of ", m, " x ", n, " x ", k, " gave ", status);
}

void ImmediateExecutor::fill_bytes(void* target, uint8_t value, int64_t bytes) {
  memset(target, value, bytes);
}

void ImmediateExecutor::run_kernel(const Launch& launch) {
  const RowRunner runner = table_.runners.at(launch.kernel);
  const Range rows{0, launch.grid.rows};
  const int64_t parts = smaller(threads_, rows.size());
  if (parts == 1 || rows.size() * launch.grid.width < kSmallestSharedLaunch) {
    runner(launch, rows);
    return;
  }
#pragma omp parallel for num_threads(threads_) schedule(static)
  for (int64_t part = 0; part < parts; ++part) runner(launch, rows.part(part, parts));
}

void ImmediateExecutor::run_gemm(const Gemm& product) {
  for (int64_t index = 0; index < product.batch; ++index) {
    Gemm single = product;
    single.batch = 1;
    for (Operand* operand : {&single.a, &single.b, &single.c}) {
      operand->matrix = operand->matrix.from(0, index * operand->batch_step);
    }
    if (single.a.matrix.dtype == DType::kF32) {
      sgemm_(single);
    } else {
      run_widened(single);
    }
  }
}

void ImmediateExecutor::run_widened(const Gemm& product) {
  const auto& [m, n, k, a, b, c, accumulate, batch] = product;
  Gemm wide = product;
  wide.a.matrix = widened(a.matrix, a.transposed ? k : m, a.transposed ? m : k, true, a_);
  wide.b.matrix = widened(b.matrix, b.transposed ? n : k, b.transposed ? k : n, true, b_);
  const bool narrow_result = c.matrix.dtype == DType::kBF16;
  if (narrow_result) wide.c.matrix = widened(c.matrix, m, n, accumulate, c_);
  sgemm_(wide);
  if (narrow_result) {
    launch({m, n, DType::kBF16}, kernels::Narrow{wide.c.matrix, c.matrix, n, m * n});
  }
}

Matrix ImmediateExecutor::widened(const Matrix& matrix, int64_t rows, int64_t width,
                                  bool with_contents, std::vector<float>& buffer) {
  buffer.resize(larger(std::ssize(buffer), rows * width));
  const Matrix wide{buffer.data(), width};
  if (with_contents) {
    launch({rows, width, DType::kBF16}, kernels::Widen{matrix, wide, width, rows * width});
  }
  return wide;
}

}  // namespace moiety::cpu
