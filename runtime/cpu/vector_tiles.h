// The inner loops of the CPU's GEMM. vector_gemm.h puts them together.
#pragma once

#include "runtime/cpu/gemm_formats.h"

namespace moiety::cpu::HWY_NAMESPACE {

// A tile of sums fills the registers, but for one step of a panel and one value of a.
inline constexpr int kTileRows = 6;
inline constexpr int kTileVectors = HWY_TARGET == HWY_AVX2 ? 2 : 4;
inline constexpr int64_t kPanelWidth = kTileVectors * kLanes;
// A step of a packed a has the tile's values side by side, and room for a whole vector of 8.
inline constexpr int64_t kPackedStep = 8;

// In a scaled format, the units of a and of the panel are one more step of each.
struct Tile {
  const float* a[kTileRows];  // each row, or only a[0] if it is packed
  const float* panel;         // [steps, kPanelWidth]
  int64_t steps;
  Matrix c;
  bool accumulate;
};

// The compiler keeps an array in registers only if each loop over it is unrolled early.
#define MOIETY_UNROLLED _Pragma("GCC unroll 6")

// A NaN that comes of bf16 values ends in zeros, so rounding keeps it one without a test.
template <class T, int kVectors>
MOIETY_SHARED void store_results(T* out, const Vector (&results)[kVectors]) {
  if constexpr (std::is_same_v<T, float> || kVectors == 1) {
    MOIETY_UNROLLED for (int v = 0; v < kVectors; ++v) store_vector(out + v * kLanes, results[v]);
  } else {
    const hn::Repartition<uint16_t, Floats> halves;
    MOIETY_UNROLLED for (int v = 0; v < kVectors; v += 2) {
      hn::StoreU(hn::ConcatOdd(halves, hn::BitCast(halves, rounded_to_bf16(results[v + 1])),
                               hn::BitCast(halves, rounded_to_bf16(results[v]))),
                 halves, &out[v * kLanes].bits);
    }
  }
}

// With fewer vectors, it takes only the panel's first columns.
template <class Format, int kRows, bool kPacked, int kVectors>
HWY_NOINLINE void multiply_tile(const Tile& tile) {
  hn::Vec<typename Format::Sums> sums[kRows][kVectors];
  const float* a[kRows];
  MOIETY_UNROLLED for (int row = 0; row < kRows; ++row) {
    a[row] = kPacked ? tile.a[0] + row : tile.a[row];
    MOIETY_UNROLLED for (auto& sum : sums[row]) sum = hn::Zero(typename Format::Sums{});
  }
  const auto of_a = [&](int row, int64_t step) __attribute__((always_inline)) {
    float word = 0;
    memcpy(&word, a[row] + (kPacked ? step * kPackedStep : step), sizeof word);
    return hn::Set(Floats{}, word);
  };
  const auto of_panel = [&](int v, int64_t step) __attribute__((always_inline)) {
    return hn::Load(Floats{}, tile.panel + step * kPanelWidth + v * kLanes);
  };
  const auto add_step = [&](int64_t step) __attribute__((always_inline)) {
    Vector values[kVectors];
    MOIETY_UNROLLED for (int v = 0; v < kVectors; ++v) values[v] = of_panel(v, step);
    MOIETY_UNROLLED for (int row = 0; row < kRows; ++row) {
      const Vector factor = of_a(row, step);
      MOIETY_UNROLLED for (int v = 0; v < kVectors; ++v) {
        sums[row][v] = Format::add_products(factor, values[v], sums[row][v]);
      }
    }
  };
  const int64_t steps = tile.steps;
  int64_t step = 0;
  for (; step + 4 <= steps; step += 4) {
    MOIETY_UNROLLED for (int64_t next = 0; next < 4; ++next) add_step(step + next);
  }
  for (; step < steps; ++step) add_step(step);

  Vector results[kRows][kVectors];
  MOIETY_UNROLLED for (int row = 0; row < kRows; ++row) {
    MOIETY_UNROLLED for (int v = 0; v < kVectors; ++v) {
      if constexpr (Format::kScaled) {
        const Vector sum = hn::ConvertTo(Floats{}, sums[row][v]);
        results[row][v] = hn::Mul(hn::Mul(sum, of_panel(v, steps)), of_a(row, steps));
      } else {
        results[row][v] = sums[row][v];
      }
    }
  }
  const auto write = [&, stride = tile.c.stride,
                      accumulate = tile.accumulate](auto* c) __attribute__((always_inline)) {
    MOIETY_UNROLLED for (int row = 0; row < kRows; ++row) {
      auto* out = c + row * stride;
      if (accumulate) {
        MOIETY_UNROLLED for (int v = 0; v < kVectors; ++v) {
          results[row][v] = hn::Add(results[row][v], load_vector(out + v * kLanes));
        }
      }
      store_results(out, results[row]);
    }
  };
  if (tile.c.dtype == DType::kF32) {
    write(static_cast<float*>(tile.c.data));
  } else {
    write(static_cast<BFloat16*>(tile.c.data));
  }
}

// The dot products of kRows rows of a with kDotColumns rows of b, which need no packing.
inline constexpr int kDotRows = 3;
inline constexpr int kDotColumns = 4;

template <int kRows, class T, class B>
HWY_NOINLINE void dot_tile(const T* const* a, const B* const* b, int64_t depth,
                           float (*dots)[kDotColumns]) {
  Vector sums[kRows][kDotColumns];
  MOIETY_UNROLLED for (auto& row : sums) {
    MOIETY_UNROLLED for (Vector& sum : row) sum = hn::Zero(Floats{});
  }
  VectorTeam<T>{}.each(depth, [&](auto at) __attribute__((always_inline)) {
    Vector factors[kRows];
    MOIETY_UNROLLED for (int row = 0; row < kRows; ++row) factors[row] = at.load(a[row]).v;
    MOIETY_UNROLLED for (int column = 0; column < kDotColumns; ++column) {
      const Vector values = at.load(b[column]).v;
      __builtin_prefetch(b[kDotColumns + column] + at.column);
      MOIETY_UNROLLED for (int row = 0; row < kRows; ++row) {
        sums[row][column] = hn::MulAdd(factors[row], values, sums[row][column]);
      }
    }
  });
  MOIETY_UNROLLED for (int row = 0; row < kRows; ++row) {
    MOIETY_UNROLLED for (int column = 0; column < kDotColumns; ++column) {
      dots[row][column] = hn::GetLane(hn::SumOfLanes(Floats{}, sums[row][column]));
    }
  }
}

#undef MOIETY_UNROLLED

// Writes steps `first` to `first + 3` of 8 rows, or on Arm of 4, as 4 rows kPanelWidth apart.
template <class Along>
MOIETY_SHARED void transpose_by_4(const Along* rows, int64_t first, float* out) {
  const hn::FixedTag<float, 4> four;
  const hn::CappedTag<float, 8> eight;
  const hn::Repartition<double, decltype(eight)> pairs;
  const auto with_partner = [&](int row) __attribute__((always_inline)) {
#if HWY_ARCH_ARM
    return rows[row].load(first, four);
#else
    return hn::Combine(eight, rows[row + 4].load(first, four), rows[row].load(first, four));
#endif
  };
  const auto write = [&](auto top, auto bottom, float* to) __attribute__((always_inline)) {
    const auto a = hn::BitCast(pairs, top);
    const auto b = hn::BitCast(pairs, bottom);
    hn::Store(hn::BitCast(eight, hn::InterleaveLower(pairs, a, b)), eight, to);
    hn::Store(hn::BitCast(eight, hn::InterleaveUpper(pairs, a, b)), eight, to + kPanelWidth);
  };
  const auto r0 = with_partner(0);
  const auto r1 = with_partner(1);
  const auto r2 = with_partner(2);
  const auto r3 = with_partner(3);
  write(hn::InterleaveLower(eight, r0, r1), hn::InterleaveLower(eight, r2, r3), out);
  write(hn::InterleaveUpper(eight, r0, r1), hn::InterleaveUpper(eight, r2, r3),
        out + 2 * kPanelWidth);
}

template <class Along>
MOIETY_SHARED void transpose_8_by_4(const Along* rows, int64_t first, float* out) {
  transpose_by_4(rows, first, out);
  if constexpr (kLanes == 4) transpose_by_4(rows + 4, first, out + 4);
}

}  // namespace moiety::cpu::HWY_NAMESPACE
