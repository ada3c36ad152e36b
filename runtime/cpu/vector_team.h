// The CPU's team: one thread that walks a row in Highway vectors. See kernels/team.h.
#pragma once

#include <hwy/highway.h>

#include <hwy/contrib/math/math-inl.h>

#include "runtime/kernels/held.h"

namespace moiety::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

using Floats = hn::ScalableTag<float>;
using Vector = hn::Vec<Floats>;
using Halves = hn::Rebind<uint16_t, Floats>;  // a vector's values as bf16
inline constexpr int64_t kLanes = hn::MaxLanes(Floats{});

struct Pack {
  Vector v;

  MOIETY_SHARED Pack(Vector vector) : v(vector) {}
  MOIETY_SHARED Pack(float value) : v(hn::Set(Floats{}, value)) {}

  friend MOIETY_SHARED Pack operator+(Pack a, Pack b) { return hn::Add(a.v, b.v); }
  friend MOIETY_SHARED Pack operator-(Pack a, Pack b) { return hn::Sub(a.v, b.v); }
  friend MOIETY_SHARED Pack operator*(Pack a, Pack b) { return hn::Mul(a.v, b.v); }
  friend MOIETY_SHARED Pack operator/(Pack a, Pack b) { return hn::Div(a.v, b.v); }
  friend MOIETY_SHARED Pack sqrt(Pack x) { return hn::Sqrt(x.v); }
  friend MOIETY_SHARED Pack reciprocal(Pack x) { return 1.0F / x; }
  friend MOIETY_SHARED Pack where_less(Pack a, Pack b, Pack yes, Pack no) {
    return hn::IfThenElse(hn::Lt(a.v, b.v), yes.v, no.v);
  }
  friend MOIETY_SHARED Pack where_equal(Pack a, Pack b, Pack yes, Pack no) {
    return hn::IfThenElse(hn::Eq(a.v, b.v), yes.v, no.v);
  }
  // 2^n · e^r, within 2 ulp, in half the instructions of Highway's Exp. It is 0 below e^-87 and
  // stops at e^88, which are near the ends of the floats. NaN stays NaN.
  friend MOIETY_SHARED Pack exp(Pack x) {
    constexpr float kRounder = 0x1.8p23F + 127;  // leaves n + 127 in the last bits of a sum
    // Only x86's minimum keeps a NaN.
    const Pack bounded = HWY_ARCH_X86 ? Pack(hn::Min(Pack(88).v, x.v)) : where_less(88, x, 88, x);
    const Pack rounded = bounded * 1.44269504F + kRounder;
    const Pack n = rounded - kRounder;
    const Pack r = (bounded - n * 0x1.62e4p-1F) - n * 0x1.7f7d1cp-20F;
    const Pack series =
        1.0F +
        r * (1.0F + r * (0.499999881F +
                         r * (0.166665182F +
                              r * (0.0416695364F + r * (0.00836894196F + r * 0.00137513143F)))));
    const Pack power = hn::BitCast(
        Floats{}, hn::ShiftLeft<23>(hn::BitCast(hn::RebindToUnsigned<Floats>{}, rounded.v)));
    return hn::IfThenZeroElse(hn::Lt(x.v, Pack(-87).v), (series * power).v);
  }
};

template <class Tag = Floats>
MOIETY_SHARED hn::Vec<Tag> load_vector(const float* from, Tag tag = {}) {
  return hn::LoadU(tag, from);
}

template <class Tag>
MOIETY_SHARED hn::Vec<Tag> widened(hn::Vec<hn::Rebind<uint16_t, Tag>> halves, Tag tag) {
  return hn::BitCast(tag, hn::ShiftLeft<16>(hn::PromoteTo(hn::RebindToUnsigned<Tag>{}, halves)));
}

template <class Tag = Floats>
MOIETY_SHARED hn::Vec<Tag> load_vector(const BFloat16* from, Tag tag = {}) {
  return widened(hn::LoadU(hn::Rebind<uint16_t, Tag>{}, &from->bits), tag);
}

MOIETY_SHARED void store_vector(float* to, Vector v) { hn::StoreU(v, Floats{}, to); }

// In the upper half of each word, as `from_float` rounds all but NaN. Highway's own truncates.
MOIETY_SHARED auto rounded_to_bf16(Vector v) {
  const hn::RebindToUnsigned<Floats> words;
  const auto bits = hn::BitCast(words, v);
  const auto odd = hn::And(hn::ShiftRight<16>(bits), hn::Set(words, 1));
  return hn::Add(hn::Add(bits, odd), hn::Set(words, 0x7fff));
}

MOIETY_SHARED auto narrowed(Vector v) {
  const hn::RebindToUnsigned<Floats> words;
  const hn::Repartition<uint16_t, Floats> halves;
  const auto result =
      hn::BitCast(halves, hn::IfThenElse(hn::RebindMask(words, hn::IsNaN(v)),
                                         hn::Set(words, 0x7fff0000), rounded_to_bf16(v)));
  return hn::LowerHalf(Halves{}, hn::ConcatOdd(halves, result, result));
}

MOIETY_SHARED void store_vector(BFloat16* to, Vector v) {
  hn::StoreU(narrowed(v), Halves{}, &to->bits);
}

// These touch only `count` values.
#if HWY_ARCH_ARM

template <class T>
MOIETY_SHARED Vector load_first(const T* from, int64_t count) {
  T copy[kLanes] = {};
  for (int64_t i = 0; i < kLanes; ++i) {
    if (i < count) copy[i] = from[i];
  }
  return load_vector(copy);
}

template <class T>
MOIETY_SHARED void store_first(T* to, int64_t count, Vector v) {
  T copy[kLanes];
  store_vector(copy, v);
  for (int64_t i = 0; i < kLanes; ++i) {
    if (i < count) to[i] = copy[i];
  }
}

#else

// Masks cover whole words, so an odd bf16 value goes by itself.
MOIETY_SHARED Vector load_first(const float* from, int64_t count) {
  return hn::MaskedLoad(hn::FirstN(Floats{}, count), Floats{}, from);
}

MOIETY_SHARED Vector load_first(const BFloat16* from, int64_t count) {
  const hn::Half<Floats> words;
  const auto pairs =
      hn::MaskedLoad(hn::FirstN(words, count / 2), words, reinterpret_cast<const float*>(from));
  const Vector even = widened(hn::BitCast(Halves{}, pairs), Floats{});
  if (count % 2 == 0) return even;
  const auto last = hn::Eq(hn::Iota(Floats{}, 1), hn::Set(Floats{}, static_cast<float>(count)));
  return hn::IfThenElse(last, hn::Set(Floats{}, to_float(from[count - 1])), even);
}

MOIETY_SHARED void store_first(float* to, int64_t count, Vector v) {
  hn::BlendedStore(v, hn::FirstN(Floats{}, count), Floats{}, to);
}

MOIETY_SHARED void store_first(BFloat16* to, int64_t count, Vector v) {
  const hn::Half<Floats> words;
  const auto values = narrowed(v);
  hn::BlendedStore(hn::BitCast(words, values), hn::FirstN(words, count / 2), words,
                   reinterpret_cast<float*>(to));
  if (count % 2 != 0) to[count - 1].bits = hn::ExtractLane(values, count - 1);
}

#endif

// One vector of columns. The last of a row may be partial, and then touches nothing beyond it.
template <bool kPartial>
struct At {
  int64_t column;
  int64_t count;

  template <class T>
  MOIETY_SHARED Pack load(const T* row) const {
    if constexpr (kPartial) {
      return load_first(row + column, count);
    } else {
      return load_vector(row + column);
    }
  }

  template <class T>
  MOIETY_SHARED void store(T* row, Pack pack) const {
    if constexpr (kPartial) {
      store_first(row + column, count, pack.v);
    } else {
      store_vector(row + column, pack.v);
    }
  }

  MOIETY_SHARED Pack fill(float value) const { return value; }
  MOIETY_SHARED Pack columns() const {
    return Pack(static_cast<float>(column)) + hn::Iota(Floats{}, 0);
  }

  MOIETY_SHARED Pack padded_with(float neutral, Pack pack) const {
    if constexpr (kPartial) {
      return hn::IfThenElse(hn::FirstN(Floats{}, count), pack.v, Pack(neutral).v);
    } else {
      return pack;
    }
  }
};

// In vector_kernels.cc, so that the kernels share one copy.
void multiply_in_kernel(const Gemm& product, float* workspace);

template <class Storage>
struct VectorTeam {
  float* workspace = nullptr;  // the thread's, for GEMMs

  MOIETY_SHARED Storage* row(const Matrix& matrix, int64_t index) const {
    return static_cast<Storage*>(matrix.data) + index * matrix.stride;
  }

  MOIETY_SHARED void each(int64_t width, const auto& body) const {
    int64_t column = 0;
    for (; column + kLanes <= width; column += kLanes) body(At<false>{column, kLanes});
    if (column < width) body(At<true>{column, (width - column) % kLanes});
  }

  MOIETY_SHARED float sum(int64_t width, const auto& body) const {
    Pack total = 0.0F;
    each(width, [&](auto at) { total = total + at.padded_with(0, body(at)); });
    return hn::GetLane(hn::SumOfLanes(Floats{}, total.v));
  }

  MOIETY_SHARED float max(int64_t width, const auto& body) const {
    Pack top = -kernels::kInfinity;
    each(width,
         [&](auto at) { top = hn::Max(top.v, at.padded_with(-kernels::kInfinity, body(at)).v); });
    return hn::GetLane(hn::MaxOfLanes(Floats{}, top.v));
  }

  MOIETY_SHARED void hold(const kernels::Runs& runs, const auto& body) const {
    body(kernels::Rereading<VectorTeam>{*this, runs});
  }

  MOIETY_SHARED float sum_of_runs(const kernels::Runs& runs, const auto& body) const {
    Pack total = 0.0F;
    for (int64_t run = 0; run < runs.count; ++run) {
      each(runs.width, [&](auto at) {
        total = total + at.padded_with(0, body(kernels::in_run(at, run * runs.stride)));
      });
    }
    return hn::GetLane(hn::SumOfLanes(Floats{}, total.v));
  }

  MOIETY_SHARED void each_index(int64_t count, const auto& body) const {
    for (int64_t index = 0; index < count; ++index) body(index);
  }

  MOIETY_SHARED void split(int64_t count, int64_t /*width*/, const auto& body) const {
    each_index(count, [&](int64_t index) { body(*this, index); });
  }

  MOIETY_SHARED void each_row(int64_t count, const auto& body) const { split(count, 0, body); }

  MOIETY_SHARED void multiply(const Gemm& product) const { multiply_in_kernel(product, workspace); }

  template <class T>
  MOIETY_SHARED void set(T* target, T value) const {
    *target = value;
  }

  MOIETY_SHARED void sync() const {}
};

}  // namespace moiety::cpu::HWY_NAMESPACE
