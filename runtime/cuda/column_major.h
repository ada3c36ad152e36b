// A Gemm in the terms of a column-major BLAS. Tests give these same arguments to one on the CPU.
#pragma once

#include <bit>
#include <cstdint>

#include "runtime/base/matrix.h"

namespace moiety::cuda {

// Sizes are as stored, before any transposing.
struct ColumnMajorMatrix {
  void* data;
  DType dtype;
  int64_t rows, columns, leading, batch_step;
  bool transposed;

  // The largest power of two, up to 256, that divides the address of every column of the batch.
  uint32_t alignment() const {
    const uintptr_t bits = reinterpret_cast<uintptr_t>(data) | 256U |
                           static_cast<uintptr_t>((leading | batch_step) * size_of(dtype));
    return 1U << static_cast<unsigned>(std::countr_zero(bits));
  }
};

struct ColumnMajorGemm {
  ColumnMajorMatrix a, b, c;
  float beta;
  int64_t batch;
};

// Row-major memory read as column-major is the transpose, and (A·B)ᵀ = Bᵀ·Aᵀ: so swap A and B.
inline ColumnMajorGemm to_column_major(const Gemm& product) {
  const auto describe = [](const Operand& operand, int64_t rows, int64_t columns) {
    return ColumnMajorMatrix{operand.matrix.data,
                             operand.matrix.dtype,
                             operand.transposed ? rows : columns,
                             operand.transposed ? columns : rows,
                             operand.matrix.stride,
                             operand.batch_step,
                             operand.transposed};
  };
  return {describe(product.b, product.k, product.n), describe(product.a, product.m, product.k),
          describe(product.c, product.m, product.n), product.accumulate ? 1.0F : 0.0F,
          product.batch};
}

}  // namespace moiety::cuda
