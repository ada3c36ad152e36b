#pragma once

#include <cstddef>
#include <cstdint>

#include "runtime/base/dtype.h"

namespace moiety {

// A row-major window on device memory, as kernels and GEMMs take it. It owns nothing.
struct Matrix {
  void* data = nullptr;
  int64_t stride = 0;  // elements from one row to the next
  DType dtype = DType::kF32;

  MOIETY_SHARED Matrix from(int64_t row, int64_t column = 0) const {
    return {static_cast<std::byte*>(data) + (row * stride + column) * size_of(dtype), stride,
            dtype};
  }

  MOIETY_SHARED bool present() const { return data != nullptr; }

  // For a matrix that is fp32 whatever the launch's storage type is.
  MOIETY_SHARED float* fp32_row(int64_t row) const {
    return static_cast<float*>(data) + row * stride;
  }
};

struct Operand {
  Matrix matrix;
  bool transposed = false;
  int64_t batch_step = 0;  // elements from one matrix of a batch to the next
  // If given, row r is row order[r] / top_k of the matrix. On the CPU or with
  // Tiling::fused_gemm, and never for c.
  const int32_t* order = nullptr;
  int32_t top_k = 1;

  MOIETY_SHARED int64_t stored_row(int64_t row) const {
    return order == nullptr ? row : order[row] / top_k;
  }
};

// c[m, n] = a[m, k] · b[k, n], summed in fp32. a and b share a type; c has that type or fp32.
// On the CPU, b may also be bf16 where a is fp32.
struct Gemm {
  int64_t m = 0;
  int64_t n = 0;
  int64_t k = 0;
  Operand a;
  Operand b;
  Operand c;  // never transposed
  bool accumulate = false;
  int64_t batch = 1;
  const char* serves = "";  // names it in profiles
};

MOIETY_SHARED Operand plain(Matrix matrix, int64_t batch_step = 0) {
  return {matrix, false, batch_step};
}
MOIETY_SHARED Operand transposed(Matrix matrix, int64_t batch_step = 0) {
  return {matrix, true, batch_step};
}

}  // namespace moiety
