// One thread's GEMM, in each of the formats of gemm_formats.h.
//
// A block of b is packed to stay in the second-level cache. Six rows of a stay in the first, and
// meet it panel by panel. What the next six need is fetched meanwhile, so operands that come from
// memory, or from scattered rows as an expert's do, cost little more than those in cache.
#pragma once

#include "runtime/cpu/kernel_table.h"
#include "runtime/cpu/vector_tiles.h"

namespace moiety::cpu::HWY_NAMESPACE {

inline constexpr int64_t kBlockDepth = 256;                       // in steps
inline constexpr int64_t kBlockSize = kBlockDepth * 32 * kLanes;  // of b, in words
// A transposed a is packed this many rows at a time, which are whole cache lines of it.
inline constexpr int64_t kStripRows = 8 * kTileRows;
inline constexpr int64_t kStripTiles = kStripRows / kTileRows;
inline constexpr int64_t kOverreach = kPackedStep - kTileRows;  // what packing reads beyond them
// Packed panels and tiles lie one more cache line apart than they are long, or those that are
// written together would compete for the same cache sets.
inline constexpr int64_t kGap = 16;
inline constexpr int64_t kPackedTile = kPackedStep * kBlockDepth + kGap;
inline constexpr int64_t kMostPanels = 128;
static_assert(kStripTiles * kPackedTile + kBlockSize + kMostPanels * (kPanelWidth + kGap) <=
              kGemmWorkspace);
static_assert(kMostPanels * kPanelWidth <= kMostColumns &&
              kBlockDepth == unbroken_sum(Bf16Method::kWidened) &&
              kBlockDepth * Pairs::kValues == unbroken_sum(Bf16Method::kNative));
// With no more rows than this, packing a transposed b would cost more than it gains.
inline constexpr int64_t kFewRows = 12;

MOIETY_SHARED void write_sums(const float* sums, int64_t count, Matrix c, bool accumulate) {
  const auto write = [&](auto* out) __attribute__((always_inline)) {
    VectorTeam<float>{}.each(count, [&](auto at) __attribute__((always_inline)) {
      at.store(out, accumulate ? at.load(sums) + at.load(out) : at.load(sums));
    });
  };
  if (c.dtype == DType::kF32) {
    write(c.fp32_row(0));
  } else {
    write(static_cast<BFloat16*>(c.data));
  }
}

template <class Format, class T, class B = T>
class Multiplication {
 public:
  MOIETY_SHARED Multiplication(const Gemm& product, float* workspace)
      : product_(product),
        a_{product.a},
        b_{product.b},
        strip_(workspace),
        block_(workspace + kStripTiles * kPackedTile) {}

  MOIETY_SHARED void run() {
    if (product_.m <= kFewRows && !product_.a.transposed && product_.b.transposed) {
      take_dot_products();
      return;
    }
    const int64_t slabs = divide_up(product_.k, kBlockDepth * kValues);
    const int64_t panels = divide_up(product_.n, kPanelWidth);
    const int64_t deepest = round_up(divide_up(product_.k, slabs), 16 * kValues);
    const int64_t blocks =
        divide_up(panels, smaller(kMostPanels, kBlockSize / kPanelWidth / (deepest / kValues)));
    for (int64_t block = 0; block < blocks; ++block) {
      const Range own = Range{0, panels}.part(block, blocks);
      columns_ = {own.begin * kPanelWidth, smaller(own.end * kPanelWidth, product_.n)};
      for (int64_t first = 0; first < product_.k; first += deepest) {
        depth_ = {first, smaller(first + deepest, product_.k)};
        if (product_.b.transposed) {
          pack_transposed_block();
        } else {
          pack_block();
        }
        if constexpr (Format::kScaled) scale_block();
        multiply_block();
      }
    }
  }

 private:
  static constexpr int64_t kValues = Format::kValues;
  template <class Value>
  using Along = typename Format::template Along<Value>;
  template <class Value>
  using Across = typename Format::template Across<Value>;

  MOIETY_SHARED int64_t steps() const { return divide_up(depth_.size(), kValues); }
  MOIETY_SHARED int64_t panel_size() const {
    return kPanelWidth * (steps() + Format::kScaled) + kGap;
  }

  // The columns that are computed: the last panel takes one vector, two or all of them.
  MOIETY_SHARED int64_t computed_columns() const {
    const int64_t rest = columns_.size() % kPanelWidth;
    return round_up(columns_.size(), rest <= 2 * kLanes ? kLanes : kPanelWidth);
  }

  HWY_NOINLINE void pack_block() const {
    constexpr int64_t kStepsAhead = 4;
    const int64_t whole = columns_.size() / kPanelWidth * kPanelWidth;
    const int64_t rest = columns_.size() - whole;
    const int64_t distance = panel_size();
    for (int64_t step = 0, last = steps() - 1; step <= last; ++step) {
      const Across<B> row(b_, depth_, step, columns_.begin);
      const Across<B> later(b_, depth_, smaller(step + kStepsAhead, last), columns_.begin);
      float* out = block_ + step * kPanelWidth;
      for (int64_t column = 0; column < whole; column += kPanelWidth, out += distance) {
        later.prefetch(column, kPanelWidth);
        for (int64_t i = 0; i < kPanelWidth; i += kLanes)
          store_vector(out + i, row.load(column + i, Floats{}));
      }
      if (rest == 0) continue;
      for (int64_t i = 0; i < kPanelWidth; i += kLanes)
        store_vector(out + i,
                     i + kLanes <= rest ? row.load(whole + i, Floats{}) : hn::Zero(Floats{}));
      for (int64_t i = rest - rest % kLanes; i < rest; ++i) out[i] = row.word(whole + i);
    }
  }

  // Columns past the last repeat it. Their sums are never stored.
  HWY_NOINLINE void pack_transposed_block() const {
    const int64_t depth = depth_.size();
    const int64_t columns = computed_columns();
    for (int64_t column = 0; column < columns; column += 8) {
      Along<B> rows[16];  // these 8, and the next
      for (int i = 0; i < 16; ++i) {
        rows[i] = {b_[smaller(columns_.begin + column + i, columns_.end - 1)] + depth_.begin};
      }
      float* out = block_ + column / kPanelWidth * panel_size() + column % kPanelWidth;
      int64_t step = 0;
      for (; step + 16 <= depth / kValues; step += 16) {
        for (int i = 8; i < 16; ++i) prefetch_lines(rows[i].row + step * kValues, 1);
        for (int64_t i = step; i < step + 16; i += 4) {
          transpose_8_by_4(rows, i, out + i * kPanelWidth);
        }
      }
      for (; step + 4 <= depth / kValues; step += 4)
        transpose_8_by_4(rows, step, out + step * kPanelWidth);
      for (; step * kValues < depth; ++step) {
        for (int i = 0; i < 8; ++i) out[step * kPanelWidth + i] = rows[i].word(step, depth);
      }
    }
  }

  HWY_NOINLINE void scale_block() const {
    for (int64_t column = 0; column < columns_.size(); column += 2 * kLanes) {
      float* words = block_ + column / kPanelWidth * panel_size() + column % kPanelWidth;
      scale_columns(Floats{}, words, kLanes, steps(), kPanelWidth);
    }
  }

  // Two tiles of four rows are faster than one of six and one of two.
  MOIETY_SHARED static int64_t tile_rows(int64_t left) {
    return left <= kTileRows ? left : left < 10 ? (left + 1) / 2 : kTileRows;
  }

  HWY_NOINLINE void pack_strip(Range rows) const {
    const hn::CappedTag<float, kPackedStep> packed;
    const auto copy_step = [&](const Across<T>& values, int64_t first, float* to)
                               __attribute__((always_inline)) {
                                 hn::Store(values.load(first, packed), packed, to);
                                 if constexpr (kLanes == 4)
                                   hn::Store(values.load(first + 4, packed), packed, to + 4);
                               };
    const Operand source = product_.a;
    const StoredRows<T> a{source};
    const int64_t width = product_.m;
    const Range depth = depth_;
    const int64_t count = steps();
    int64_t tiles = kStripTiles;
    if (rows.begin + kStripRows + kOverreach <= width) {
      for (int64_t step = 0; step < count; ++step) {
        const Across<T> values(a, depth, step, rows.begin);
        float* out = strip_ + step * kPackedStep;
        for (int64_t tile = 0; tile < kStripTiles; ++tile) {
          copy_step(values, tile * kTileRows, out + tile * kPackedTile);
        }
      }
    } else {
      tiles = 0;
      for (int64_t row = rows.begin; row < rows.end; ++tiles) {
        const int64_t own = tile_rows(rows.end - row);
        const bool vector_fits = row + kPackedStep <= width;
        for (int64_t step = 0; step < count; ++step) {
          const Across<T> values(a, depth, step, row);
          float* place = strip_ + tiles * kPackedTile + step * kPackedStep;
          if (vector_fits) {
            copy_step(values, 0, place);
          } else {
#pragma GCC unroll 6
            for (int64_t i = 0; i < kTileRows; ++i) place[i] = values.word(smaller(i, own - 1));
          }
        }
        row += own;
      }
    }
    for (int64_t tile = 0; Format::kScaled && tile < tiles; tile += 2) {
      scale_columns(packed, strip_ + tile * kPackedTile, kPackedTile, count, kPackedStep);
    }
  }

  // A row of a as words, which are where it lies if they can be.
  MOIETY_SHARED const float* words_of_a(int64_t row, int64_t place) const {
    const T* values = a_[row] + depth_.begin;
    const auto* words = reinterpret_cast<const float*>(values);
    float* copy = strip_ + place * (kBlockDepth + kGap);
    if constexpr (sizeof(T) * kValues != sizeof(float)) {
      VectorTeam<T>{}.each(depth_.size(), [&](auto at) { at.store(copy, at.load(values)); });
      return copy;
    }
    if (depth_.size() % kValues != 0 || reinterpret_cast<uintptr_t>(values) % sizeof(float) != 0) {
      copy[steps() - 1] = 0;
      words = static_cast<float*>(memcpy(copy, values, depth_.size() * sizeof(T)));
    }
    if constexpr (!Format::kScaled) return words;
    scale_row(words, steps(), copy);
    return copy;
  }

  // What a row of tiles fetches for later ones, a little with each panel.
  struct Errands {
    const T* starts[kBlockDepth * kValues / kStripTiles];
    int64_t count = 0;
    int64_t length = 0;
  };

  HWY_NOINLINE void multiply_block() const {
    Tile tile{.a = {},
              .panel = nullptr,
              .steps = steps(),
              .c = product_.c.matrix,
              .accumulate = product_.accumulate || depth_.begin > 0};
    Errands errands;
    if (!product_.a.transposed) {
      errands.length = depth_.size();
      for (Range rows; rows.end < product_.m;) {
        rows = {rows.end, rows.end + tile_rows(product_.m - rows.end)};
        for (int64_t i = 0; i < rows.size(); ++i) tile.a[i] = words_of_a(rows.begin + i, i);
        errands.count = smaller(kTileRows, product_.m - rows.end);
        for (int64_t i = 0; i < errands.count; ++i) {
          errands.starts[i] = a_[rows.end + i] + depth_.begin;
        }
        multiply_rows<false>(tile, rows, errands);
      }
      return;
    }
    for (Range strip; strip.end < product_.m;) {
      strip = {strip.end, smaller(strip.end + kStripRows, product_.m)};
      pack_strip(strip);
      errands.length = smaller(kStripRows, product_.m - strip.end);
      int64_t index = 0;
      for (Range rows{strip.begin, strip.begin}; rows.end < strip.end; ++index) {
        rows = {rows.end, rows.end + tile_rows(strip.end - rows.end)};
        tile.a[0] = strip_ + index * kPackedTile;
        const Range own = depth_.part(index, kStripTiles);
        errands.count = errands.length > 0 ? own.size() : 0;
        for (int64_t i = 0; i < errands.count; ++i) {
          errands.starts[i] = a_[own.begin + i] + strip.end + kOverreach;
        }
        multiply_rows<true>(tile, rows, errands);
      }
    }
  }

  template <bool kPacked, int kVectors>
  MOIETY_SHARED static auto tile_of(int64_t rows) {
    constexpr void (*kTiles[])(const Tile&) = {
        multiply_tile<Format, 1, kPacked, kVectors>, multiply_tile<Format, 2, kPacked, kVectors>,
        multiply_tile<Format, 3, kPacked, kVectors>, multiply_tile<Format, 4, kPacked, kVectors>,
        multiply_tile<Format, 5, kPacked, kVectors>, multiply_tile<Format, 6, kPacked, kVectors>};
    return kTiles[rows - 1];
  }

  template <bool kPacked>
  MOIETY_SHARED void multiply_rows(Tile& tile, Range rows, const Errands& errands) const {
    const auto multiply = tile_of<kPacked, kTileVectors>(rows.size());
    const int64_t value_bytes = size_of(tile.c.dtype);
    const int64_t row_bytes = tile.c.stride * value_bytes;
    const int64_t panel_bytes = kPanelWidth * value_bytes;
    const int64_t whole_panels = columns_.size() / kPanelWidth;
    const int64_t rest = columns_.size() % kPanelWidth;
    const int64_t distance = panel_size();
    const int64_t errands_each = divide_up(errands.count, larger(whole_panels, 1));

    int64_t errand = 0;
    tile.panel = block_;
    tile.c = product_.c.matrix.from(rows.begin, columns_.begin);
    for (int64_t panel = 0; panel < whole_panels; ++panel) {
      for (const int64_t end = smaller(errand + errands_each, errands.count); errand < end;) {
        prefetch_lines(errands.starts[errand++], errands.length);
      }
      auto* const c = static_cast<std::byte*>(tile.c.data);
      const std::byte* next =
          c +
          (panel + 1 < whole_panels ? panel_bytes : rows.size() * row_bytes - panel * panel_bytes);
#pragma GCC unroll 6
      for (int i = 0; i < kTileRows; ++i) prefetch_lines(next + i * row_bytes, panel_bytes);
      multiply(tile);
      tile.panel += distance;
      tile.c.data = c + panel_bytes;
    }
    if (rest == 0) return;
    while (errand < errands.count) prefetch_lines(errands.starts[errand++], errands.length);
    const auto narrow = rest <= kLanes       ? tile_of<kPacked, 1>(rows.size())
                        : rest <= 2 * kLanes ? tile_of<kPacked, 2>(rows.size())
                                             : multiply;
    if (computed_columns() == columns_.size()) {
      narrow(tile);
    } else {
      multiply_edge(narrow, tile, rows.size(), rest);
    }
  }

  HWY_NOINLINE static void multiply_edge(void (*multiply)(const Tile&), const Tile& tile,
                                         int64_t rows, int64_t columns) {
    float sums[kTileRows][kPanelWidth];
    Tile whole = tile;
    whole.c = {sums[0], kPanelWidth};
    whole.accumulate = false;
    multiply(whole);
    for (int64_t row = 0; row < rows; ++row)
      write_sums(sums[row], columns, tile.c.from(row), tile.accumulate);
  }

  HWY_NOINLINE void take_dot_products() const {
    constexpr void (*kTiles[])(const T* const*, const B* const*, int64_t, float(*)[kDotColumns]) = {
        dot_tile<1, T, B>, dot_tile<2, T, B>, dot_tile<3, T, B>};
    const T* a[kFewRows];
    for (int64_t row = 0; row < product_.m; ++row) a[row] = a_[row];
    for (int64_t first = 0; first < product_.n; first += kDotColumns) {
      const B* b[2 * kDotColumns];  // these, and the next
      for (int i = 0; i < 2 * kDotColumns; ++i) b[i] = b_[smaller(first + i, product_.n - 1)];
      for (int64_t top = 0; top < product_.m; top += kDotRows) {
        const int64_t rows = smaller(kDotRows, product_.m - top);
        float dots[kDotRows][kDotColumns];
        kTiles[rows - 1](a + top, b, product_.k, dots);
        for (int64_t row = 0; row < rows; ++row) {
          write_sums(dots[row], smaller(kDotColumns, product_.n - first),
                     product_.c.matrix.from(top + row, first), product_.accumulate);
        }
      }
    }
  }

  const Gemm& product_;
  StoredRows<T> a_;
  StoredRows<B> b_;
  float* strip_;
  float* block_;
  Range columns_, depth_;  // of the block
};

inline void multiply(const Gemm& product, Bf16Method method, float* workspace) {
  if (by_storage(product.b.matrix.dtype, true, false)) {
    Multiplication<Fp32, float>(product, workspace).run();
  } else if (by_storage(product.a.matrix.dtype, true, false)) {
    Multiplication<Fp32, float, BFloat16>(product, workspace).run();
  } else if (method == Bf16Method::kWidened) {
    Multiplication<Fp32, BFloat16>(product, workspace).run();
#if HWY_ARCH_X86
  } else if (method == Bf16Method::kInt16Vnni) {
    Multiplication<Int16Pairs<true>, BFloat16>(product, workspace).run();
  } else {
    using Rest = std::conditional_t<HWY_TARGET == HWY_AVX2, Int16Pairs<false>, Bf16Pairs>;
    Multiplication<Rest, BFloat16>(product, workspace).run();
#endif
  }
}

}  // namespace moiety::cpu::HWY_NAMESPACE
