#pragma once

#include "runtime/base/matrix.h"

namespace moiety {

// One product for each group of consecutive rows, each with its own weights.
//
// `whole` is written for a block of rows and the weights of group 0. If its `a` is transposed, the
// rows are summed over and `c` is the stack of weights; otherwise `b` is. A group may be empty, and
// rows outside every group are neither read nor written.
struct GroupedGemm {
  Gemm whole;
  const int32_t* starts = nullptr;  // group g is rows starts[g] to starts[g + 1]
  Range groups;                     // at least those that meet the block
  int64_t first_row = 0;            // of the block

  // An empty group's product has m = 0, whichever size its rows are.
  MOIETY_SHARED Gemm part(int64_t group) const {
    const int64_t block_rows = whole.a.transposed ? whole.k : whole.m;
    const int64_t first = smaller(larger(starts[group] - first_row, 0), block_rows);
    const int64_t rows = smaller(larger(starts[group + 1] - first_row, 0), block_rows) - first;
    Gemm product = whole;
    if (rows == 0) {
      product.m = 0;
      return product;
    }
    product.a.matrix = whole.a.matrix.from(first);
    if (whole.a.transposed) {
      product.k = rows;
      product.b.matrix = whole.b.matrix.from(first);
      product.c.matrix = whole.c.matrix.from(0, group * whole.m * whole.n);
    } else {
      product.m = rows;
      product.b.matrix = whole.b.matrix.from(0, group * whole.n * whole.k);
      product.c.matrix = whole.c.matrix.from(first);
    }
    return product;
  }
};

// SwiGLU and the rows' gates, applied by a grouped GEMM to its result, which is first rounded to
// bf16. It takes the place of `c`. See kernels::SwiGlu.
struct SwiGluEpilogue {
  // Forward, the product is the up-projection. Backward, it is the activation's gradient.
  enum class Pass : uint8_t { kNone, kForward, kBackward };
  static constexpr int64_t kColumnsInPart = 256;

  Pass pass = Pass::kNone;
  Matrix projected;   // written forward, if it is present; backward, replaced by its gradient
  Matrix activation;  // written in both passes
  const int32_t* order = nullptr;  // row r has the gate gates[order[r]]
  const float* gates = nullptr;    // may be null
  Matrix dgate_parts;  // fp32: each row's gate's gradient, in parts of the columns. May be absent
};

// The parts of a GroupedGemm in device memory, as the arrays that a grouped kernel reads.
struct GroupTable {
  struct Sizes {
    int32_t m, n, k;
  };
  enum Side : uint8_t { kA, kB, kC, kSides };
  // The strides and sizes again, each in an array of int32, as cuBLASLt reads them.
  enum Number : uint8_t { kStrideA, kStrideB, kStrideC, kM, kN, kK, kNumbers };
  static constexpr int64_t kBytesPerGroup =
      kSides * (sizeof(void*) + sizeof(int64_t)) + sizeof(Sizes) + kNumbers * sizeof(int32_t);

  void* memory = nullptr;
  int64_t groups = 0;

  // A side's strides follow its pointers, which keeps those aligned to 16 bytes for cuBLASLt.
  MOIETY_SHARED void** pointers(Side side) const {
    return static_cast<void**>(memory) + side * groups * 2;
  }
  MOIETY_SHARED int64_t* strides(Side side) const {
    return reinterpret_cast<int64_t*>(pointers(side) + groups);
  }
  MOIETY_SHARED Sizes* sizes() const { return reinterpret_cast<Sizes*>(pointers(kSides)); }
  MOIETY_SHARED int32_t* numbers(Number number) const {
    return reinterpret_cast<int32_t*>(sizes() + groups) + number * groups;
  }
};

// A grouped kernel moves rows 16 bytes at a time, and cannot check that itself.
inline bool rows_are_aligned(const Matrix& matrix) {
  return reinterpret_cast<uintptr_t>(matrix.data) % 16 == 0 &&
         matrix.stride * size_of(matrix.dtype) % 16 == 0;
}

}  // namespace moiety
