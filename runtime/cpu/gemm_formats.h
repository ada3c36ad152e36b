// How the CPU's GEMM holds and multiplies its operands. It works in 32-bit words, whatever they
// hold, and one step of a sum is a word: one fp32 value, or two 16-bit ones.
#pragma once

#include <bit>

#include "runtime/cpu/vector_team.h"

namespace moiety::cpu::HWY_NAMESPACE {

using Integers = hn::RebindToSigned<Floats>;

inline constexpr int64_t kLineBytes = 64;

template <class T>
MOIETY_SHARED void prefetch_lines(const T* start, int64_t count) {
  for (int64_t i = 0; i < count; i += kLineBytes / sizeof(T)) __builtin_prefetch(start + i, 0, 2);
}

// The most columns that are read across at once.
inline constexpr int64_t kMostColumns = 8192;

// The rows of an operand as they are stored, whether or not it is transposed.
template <class T>
struct StoredRows {
  const Operand& operand;

  MOIETY_SHARED const T* operator[](int64_t row) const {
    return static_cast<const T*>(operand.matrix.data) +
           operand.stored_row(row) * operand.matrix.stride;
  }
};

// Each word is one value, widened if it is bf16.
struct Fp32 {
  static constexpr int64_t kValues = 1;
  static constexpr bool kScaled = false;
  using Sums = Floats;

  // The words of a row that runs along the sum, which has `count` values.
  template <class T>
  struct Along {
    const T* row;

    MOIETY_SHARED auto load(int64_t step, auto tag) const { return load_vector(row + step, tag); }
    MOIETY_SHARED float word(int64_t step, int64_t /*count*/) const { return to_float(row[step]); }
  };

  // The words of one step, where rows run across the sum.
  template <class T>
  struct Across {
    const T* row;

    MOIETY_SHARED Across(StoredRows<T> rows, Range depth, int64_t step, int64_t first_column)
        : row(rows[depth.begin + step] + first_column) {}
    MOIETY_SHARED auto load(int64_t column, auto tag) const {
      return load_vector(row + column, tag);
    }
    MOIETY_SHARED float word(int64_t column) const { return to_float(row[column]); }
    MOIETY_SHARED void prefetch(int64_t column, int64_t count) const {
      prefetch_lines(row + column, count);
    }
  };

  MOIETY_SHARED static Vector add_products(Vector a, Vector b, Vector sums) {
    return hn::MulAdd(a, b, sums);
  }
};

// Each word is two neighbours along the sum. An odd sum ends with a zero.
struct Pairs {
  static constexpr int64_t kValues = 2;

  MOIETY_SHARED static float word_of(BFloat16 first, BFloat16 second) {
    return std::bit_cast<float>(first.bits | static_cast<uint32_t>(second.bits) << 16U);
  }

  template <class T>
  struct Along {
    const T* row;

    template <class Tag>
    MOIETY_SHARED auto load(int64_t step, Tag tag) const {
      return hn::BitCast(tag, hn::LoadU(hn::Repartition<uint16_t, Tag>{}, &row[2 * step].bits));
    }
    MOIETY_SHARED float word(int64_t step, int64_t count) const {
      return word_of(row[2 * step], 2 * step + 1 < count ? row[2 * step + 1] : T{});
    }
  };

  template <class T>
  struct Across {
    static constexpr T kZeros[kMostColumns] = {};
    const T* even;
    const T* odd = kZeros;

    MOIETY_SHARED Across(StoredRows<T> rows, Range depth, int64_t step, int64_t first_column)
        : even(rows[depth.begin + 2 * step] + first_column) {
      if (2 * step + 1 < depth.size()) odd = rows[depth.begin + 2 * step + 1] + first_column;
    }
    template <class Tag>
    MOIETY_SHARED auto load(int64_t column, Tag tag) const {
      const auto low = hn::PromoteTo(hn::RebindToUnsigned<Tag>{},
                                     hn::LoadU(hn::Rebind<uint16_t, Tag>{}, &even[column].bits));
      return hn::Or(hn::BitCast(tag, low), load_vector(odd + column, tag));
    }
    MOIETY_SHARED float word(int64_t column) const { return word_of(even[column], odd[column]); }
    MOIETY_SHARED void prefetch(int64_t column, int64_t count) const {
      prefetch_lines(even + column, count);
      prefetch_lines(odd + column, count);
    }
  };
};

#if HWY_ARCH_X86

// The next two name instructions that this file's target lacks, and run only where those exist.
struct Bf16Pairs : Pairs {
  static constexpr bool kScaled = false;
  using Sums = Floats;

  MOIETY_SHARED static Vector add_products(Vector a, Vector b, Vector sums) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sums.raw) : "v"(a.raw), "v"(b.raw));
    return sums;
  }
};

// Pairs of 16-bit integers: see IntegerScale.
template <bool kVnni>
struct Int16Pairs : Pairs {
  static constexpr bool kScaled = true;
  using Sums = Integers;

  MOIETY_SHARED static hn::Vec<Sums> add_products(Vector a, Vector b, hn::Vec<Sums> sums) {
    if constexpr (kVnni) {
#if HWY_TARGET == HWY_AVX2
      asm("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sums.raw) : "x"(a.raw), "x"(b.raw));
#else
      asm("vpdpwssd %2, %1, %0" : "+v"(sums.raw) : "v"(a.raw), "v"(b.raw));
#endif
    } else {
      // As two intrinsics, the compiler hoists the products and runs out of registers.
      decltype(sums.raw) products;
      asm("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0"
          : "+x"(sums.raw), "=&x"(products)
          : "x"(a.raw), "x"(b.raw));
    }
    return sums;
  }
};

#endif

// Turns bf16 pairs into 16-bit integers, for a run of values along the sum in each lane.
//
// A power of two brings the run's Euclidean norm to just under 2^15. By Cauchy-Schwarz the sum of
// two runs' products then fits 32 bits, however long they are, and all but the smallest values keep
// every bit. A run whose squares have no finite sum makes its results NaN.
template <class Tag>
class IntegerScale {
 public:
  using Words = hn::Vec<Tag>;

  // The second value is taken with the first as further digits, which adds at most 1%.
  struct Squares {
    Words first = hn::Zero(Tag{}), second = hn::Zero(Tag{});

    MOIETY_SHARED void add(Words pairs) {
      first = hn::MulAdd(first_of(pairs), first_of(pairs), first);
      second = hn::MulAdd(pairs, pairs, second);
    }
    MOIETY_SHARED Words total() const { return hn::Add(first, second); }
  };

  MOIETY_SHARED explicit IntegerScale(Words squares) {
    const Words with_flushed = hn::Add(squares, hn::Set(Tag{}, 0x1p-116F));
    const auto exponent = hn::ShiftRight<23>(hn::BitCast(Bits{}, hn::Abs(with_flushed)));
    const auto half = hn::ShiftRight<1>(hn::Add(exponent, hn::Set(Bits{}, 1)));
    const auto power = [](auto biased) { return hn::BitCast(Tag{}, hn::ShiftLeft<23>(biased)); };
    factor_ = power(hn::Sub(hn::Set(Bits{}, 127 + 78), half));
    // A NaN of its own, since that of the squares may end in the bits of a neighbour.
    unit_ = hn::IfThenElse(hn::Lt(squares, hn::Set(Tag{}, kernels::kInfinity)),
                           power(hn::Add(hn::Set(Bits{}, 127 - 78), half)),
                           hn::BitCast(Tag{}, hn::Set(Bits{}, 0x7fc00000)));
  }

  // What an integer's 1 stands for.
  MOIETY_SHARED Words unit() const { return unit_; }

  MOIETY_SHARED Words integers(Words pairs) const {
    const auto rounded = [&](Words values) {  // the integer is in the last bits of this sum
      return hn::BitCast(Bits{}, hn::MulAdd(values, factor_, hn::Set(Tag{}, 0x1.8p23F)));
    };
    const Words second = hn::And(pairs, hn::BitCast(Tag{}, hn::Set(Bits{}, 0xffff0000)));
    const hn::Repartition<uint16_t, Tag> halves;
    return hn::BitCast(Tag{}, hn::OddEven(hn::BitCast(halves, hn::ShiftLeft<16>(rounded(second))),
                                          hn::BitCast(halves, rounded(first_of(pairs)))));
  }

 private:
  using Bits = hn::RebindToUnsigned<Tag>;

  MOIETY_SHARED static Words first_of(Words pairs) {
    return hn::BitCast(Tag{}, hn::ShiftLeft<16>(hn::BitCast(Bits{}, pairs)));
  }

  Words factor_, unit_;
};

// Scales two vectors' worth of packed columns in place, and writes their units as one more step.
// Two at once keep the multipliers busy.
template <class Tag>
MOIETY_SHARED void scale_columns(Tag tag, float* words, int64_t distance, int64_t steps,
                                 int64_t stride) {
  typename IntegerScale<Tag>::Squares left, right;
  const float* const end = words + steps * stride;
  for (const float* at = words; at < end; at += stride) {
    left.add(hn::Load(tag, at));
    right.add(hn::Load(tag, at + distance));
  }
  const IntegerScale<Tag> of_left(left.total()), of_right(right.total());
  for (; words < end; words += stride) {
    const auto second = of_right.integers(hn::Load(tag, words + distance));
    hn::Store(of_left.integers(hn::Load(tag, words)), tag, words);
    hn::Store(second, tag, words + distance);
  }
  hn::Store(of_left.unit(), tag, words);
  hn::Store(of_right.unit(), tag, words + distance);
}

// The same for one row, whose unit follows its words. `out` has room for a vector more.
MOIETY_SHARED void scale_row(const float* words, int64_t steps, float* out) {
  IntegerScale<Floats>::Squares squares;
  const VectorTeam<float> team;
  team.each(steps, [&](auto at) __attribute__((always_inline)) { squares.add(at.load(words).v); });
  const IntegerScale<Floats> scale(hn::SumOfLanes(Floats{}, squares.total()));
  team.each(steps, [&](auto at) __attribute__((always_inline)) {
    hn::Store(scale.integers(at.load(words).v), Floats{}, out + at.column);
  });
  out[steps] = hn::GetLane(scale.unit());
}

}  // namespace moiety::cpu::HWY_NAMESPACE
