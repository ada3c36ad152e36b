// team.multiply on a GPU: a block of kMostLanes threads multiplies small fp32 matrices on tensor
// cores, a tile at a time through shared memory.
#pragma once

#include "runtime/cuda/lane_team.h"

namespace moiety::cuda {

// Tensor cores read 11 bits of each operand (TF32). With `kExact`, the rest gets two more products.
template <bool kExact>
class BlockProduct {
 public:
  static __device__ __forceinline__ void run(const Gemm& product) {
    const auto m = static_cast<int>(product.m);
    const auto n = static_cast<int>(product.n);
    const auto k = static_cast<int>(product.k);
#pragma unroll 1
    for (int top = 0; top < m; top += kTile) {
#pragma unroll 1
      for (int left = 0; left < n; left += kTile) {
        Sums sums{};
#pragma unroll 1
        for (int first = 0; first < k; first += kDepth) {
          __syncthreads();  // also for what other lanes have just written to the operands
          const Staged a = stage(0, product.a.matrix, !product.a.transposed, top, m, first, k);
          const Staged b = stage(1, product.b.matrix, product.b.transposed, left, n, first, k);
          __syncthreads();
          if (top + own_row() < m && left + own_column() < n) add_products(a, b, k - first, sums);
        }
        store(sums, product.c.matrix.from(top, left), m - top, n - left, product.accumulate);
      }
    }
    __syncthreads();
  }

 private:
  static constexpr int kTile = 64;
  static constexpr int kDepth = 32;
  static constexpr int kOwn = kTile * kDepth / kMostLanes;

  // A warp has 32 × 16 of the tile, as 2 × 2 results of mma.
  using Sums = float[2][2][4];

  // An operand's part, as it lies in memory. The padding spreads a warp's reads over the banks.
  struct Staged {
    float* values;
    bool runs_along_sum;

    __device__ float& at(int outer, int inner) const {
      return values[runs_along_sum ? outer * (kDepth + 4) + inner : inner * (kTile + 8) + outer];
    }
  };

  static __device__ int thread() { return static_cast<int>(threadIdx.x); }
  static __device__ int own_row() { return thread() / 128 * 32; }
  static __device__ int own_column() { return thread() / 32 % 4 * 16; }

  static __device__ __forceinline__ Staged stage(int which, const Matrix& from, bool runs_along_sum,
                                                 int start, int size, int first, int k) {
    __shared__ float room[2][kTile * (kDepth + 4)];
    const Staged staged{room[which], runs_along_sum};
    const int run = runs_along_sum ? kDepth : kTile;
    const int step = kMostLanes / run;
    const int row = (runs_along_sum ? start : first) + thread() / run;
    const int column = (runs_along_sum ? first : start) + thread() % run;
    const int rows = column >= (runs_along_sum ? k : size) ? 0 : runs_along_sum ? size : k;
    const float* own = from.fp32_row(row) + column;
    float loaded[kOwn];
#pragma unroll
    for (int i = 0; i < kOwn; ++i)
      loaded[i] = row + i * step < rows ? own[i * step * from.stride] : 0;
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      const int line = thread() / run + i * step;
      (runs_along_sum ? staged.at(line, thread() % run) : staged.at(thread() % run, line)) =
          kExact ? loaded[i] : rounded(loaded[i]);
    }
    return staged;
  }

  // A NaN may carry into the sign, so what is not finite is added back.
  static __device__ float rounded(float value) {
    return fmaf(value, 0, bit_copy<float>((bit_copy<uint32_t>(value) + 0x1000U) & ~0x1fffU));
  }

  static __device__ void mma(const float (&a)[4], const float (&b)[2], float (&c)[4]) {
    const auto bits = [](float value) { return bit_copy<uint32_t>(value); };
    asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
        "{%8, %9}, {%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(bits(a[0])), "r"(bits(a[1])), "r"(bits(a[2])), "r"(bits(a[3])), "r"(bits(b[0])),
          "r"(bits(b[1])));
  }

  // Leaves the leading bits in `values`.
  template <int kCount>
  static __device__ void split(float (&values)[kCount], float (&rest)[kCount]) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const float whole = values[i];
      values[i] = rounded(whole);
      rest[i] = whole - values[i];
    }
  }

  static __device__ __forceinline__ void add_products(const Staged& a, const Staged& b, int depth,
                                                      Sums& sums) {
    const int group = thread() % 32 / 4;
#pragma unroll 1
    for (int first = 0; first < kDepth && first < depth; first += 8) {
      const int inner = first + thread() % 4;
      float of_a[2][4];
      float of_b[2][2];
      float rest_of_a[2][4];
      float rest_of_b[2][2];
#pragma unroll
      for (int i = 0; i < 2; ++i) {
#pragma unroll
        for (int j = 0; j < 4; ++j)
          of_a[i][j] = a.at(own_row() + 16 * i + j % 2 * 8 + group, inner + j / 2 * 4);
#pragma unroll
        for (int j = 0; j < 2; ++j) of_b[i][j] = b.at(own_column() + 8 * i + group, inner + 4 * j);
        if constexpr (kExact) {
          split(of_a[i], rest_of_a[i]);
          split(of_b[i], rest_of_b[i]);
        }
      }
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if constexpr (kExact) {
          // Tensor cores truncate their sums, so the running ones are kept outside them.
          float part[4]{};
          mma(rest_of_a[i / 2], of_b[i % 2], part);
          mma(of_a[i / 2], rest_of_b[i % 2], part);
          mma(of_a[i / 2], of_b[i % 2], part);
#pragma unroll
          for (int j = 0; j < 4; ++j) sums[i / 2][i % 2][j] += part[j];
        } else {
          mma(of_a[i / 2], of_b[i % 2], sums[i / 2][i % 2]);
        }
      }
    }
  }

  static __device__ __forceinline__ void store(Sums& sums, const Matrix& to, int rows, int columns,
                                               bool adds) {
    const int first_row = own_row() + thread() % 32 / 4;
    const int first_column = own_column() + thread() % 4 * 2;
    const auto each = [&](const auto& use) {
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        const int row = first_row + i / 8 * 16 + i / 2 % 2 * 8;
        const int column = first_column + i / 4 % 2 * 8 + i % 2;
        if (row < rows && column < columns)
          use(to.fp32_row(row)[column], sums[i / 8][i / 4 % 2][i % 4]);
      }
    };
    // Apart, so that the loads do not wait for each other.
    if (adds) each([](const float& stored, float& sum) { sum += stored; });
    each([](float& stored, const float& sum) { stored = sum; });
  }
};

}  // namespace moiety::cuda
