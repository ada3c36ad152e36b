// CUDA's team: 1 to 256 threads ("lanes") that share a row. See kernels/team.h.
// Nothing here needs nvcc, so tests run the same code on the CPU with other Wiring.
#pragma once

#include "runtime/core/stream.h"
#include "runtime/kernels/team.h"

namespace moiety::cuda {

inline constexpr int kWarpLanes = 32;
inline constexpr int kMostLanes = 256;
inline constexpr int kPackWidth = 8;  // one 16-byte access of bf16, or two of fp32

// The log2 of the lanes, up to `most`, that give each lane one pack.
MOIETY_SHARED int log_of_lanes(int64_t width, int most) {
  int log = 0;
  while (1 << log < most && kPackWidth << log < width) ++log;
  return log;
}

// A team wider than a warp is a whole block, since it needs the block's barrier.
struct BlockShape {
  int lanes;
  int teams;
  int64_t blocks;

  explicit BlockShape(const Grid& grid)
      : lanes(1 << log_of_lanes(grid.width, kMostLanes)),
        teams(lanes > kWarpLanes ? 1 : 4 * kWarpLanes / lanes),
        blocks(divide_up(grid.rows, teams)) {}
};

template <int kCount>
struct Pack {
  float v[kCount];

  Pack() = default;
  MOIETY_SHARED Pack(float value) {
    for (float& element : v) element = value;
  }

  template <class Function>
  static MOIETY_SHARED Pack of(const Function& element) {
    Pack result;
    for (int i = 0; i < kCount; ++i) result.v[i] = element(i);
    return result;
  }

  friend MOIETY_SHARED Pack operator+(const Pack& a, const Pack& b) {
    return of([&](int i) { return a.v[i] + b.v[i]; });
  }
  friend MOIETY_SHARED Pack operator-(const Pack& a, const Pack& b) {
    return of([&](int i) { return a.v[i] - b.v[i]; });
  }
  friend MOIETY_SHARED Pack operator*(const Pack& a, const Pack& b) {
    return of([&](int i) { return a.v[i] * b.v[i]; });
  }
  friend MOIETY_SHARED Pack operator/(const Pack& a, const Pack& b) {
    return of([&](int i) { return a.v[i] / b.v[i]; });
  }
  friend MOIETY_SHARED Pack exp(const Pack& x) {
    return of([&](int i) { return expf(x.v[i]); });
  }
  friend MOIETY_SHARED Pack sqrt(const Pack& x) {
    return of([&](int i) { return sqrtf(x.v[i]); });
  }
  friend MOIETY_SHARED Pack where_less(const Pack& a, const Pack& b, const Pack& yes,
                                       const Pack& no) {
    return of([&](int i) { return a.v[i] < b.v[i] ? yes.v[i] : no.v[i]; });
  }
  friend MOIETY_SHARED Pack where_equal(const Pack& a, const Pack& b, const Pack& yes,
                                        const Pack& no) {
    return of([&](int i) { return a.v[i] == b.v[i] ? yes.v[i] : no.v[i]; });
  }
};

// Sixteen bytes, moved by one instruction.
struct __attribute__((aligned(16), may_alias)) Quad {
  uint32_t words[4];
};

// Left to itself, nvcc splits some of these stores into words.
MOIETY_SHARED void store_quad(void* to, const Quad& quad) {
#ifdef __CUDA_ARCH__
  const auto& [x, y, z, w] = quad.words;
  __stwb(static_cast<uint4*>(to), uint4{x, y, z, w});
#else
  *static_cast<Quad*>(to) = quad;
#endif
}

// Two bf16 values, the first in the low half.
MOIETY_SHARED uint32_t narrow_pair(float first, float second) {
#ifdef __CUDA_ARCH__
  uint32_t word = 0;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(second), "f"(first));
  return word;
#else
  return from_float<BFloat16>(first).bits | uint32_t{from_float<BFloat16>(second).bits} << 16U;
#endif
}

template <int kCount>
struct Columns {
  int64_t column;

  MOIETY_SHARED Pack<kCount> fill(float value) const { return value; }
  MOIETY_SHARED Pack<kCount> columns() const {
    return Pack<kCount>::of(
        [&](int i) { return static_cast<float>(column) + static_cast<float>(i); });
  }
};

// One element at a time: the end of a row, or a row that is not aligned.
template <int kCount>
struct AtElements : Columns<kCount> {
  template <class T>
  MOIETY_SHARED Pack<kCount> load(const T* row) const {
    return Pack<kCount>::of([&](int i) { return to_float(row[this->column + i]); });
  }

  template <class T>
  MOIETY_SHARED void store(T* row, const Pack<kCount>& pack) const {
    for (int i = 0; i < kCount; ++i) row[this->column + i] = from_float<T>(pack.v[i]);
  }
};

struct AtQuads : Columns<kPackWidth> {
  template <class T>
  MOIETY_SHARED Pack<kPackWidth> load(const T* row) const {
    constexpr int kPerQuad = sizeof(Quad) / sizeof(T);
    T values[kPackWidth];
    for (int first = 0; first < kPackWidth; first += kPerQuad) {
      const Quad quad = *reinterpret_cast<const Quad*>(row + column + first);
      memcpy(values + first, &quad, sizeof quad);
    }
    return Pack<kPackWidth>::of([&](int i) { return to_float(values[i]); });
  }

  MOIETY_SHARED void store(float* row, const Pack<kPackWidth>& pack) const {
    for (int first = 0; first < kPackWidth; first += 4) {
      Quad quad;
      memcpy(&quad, pack.v + first, sizeof quad);
      store_quad(row + column + first, quad);
    }
  }

  MOIETY_SHARED void store(BFloat16* row, const Pack<kPackWidth>& pack) const {
    Quad quad;
    for (int i = 0; i < 4; ++i) quad.words[i] = narrow_pair(pack.v[2 * i], pack.v[2 * i + 1]);
    store_quad(row + column, quad);
  }
};

// Touches no memory, and only notes the rows' addresses. The compiler drops all else in the body.
struct AddressProbe : Columns<kPackWidth> {
  uintptr_t* bits;

  MOIETY_SHARED Pack<kPackWidth> load(const void* row) const {
    *bits |= reinterpret_cast<uintptr_t>(row);
    return 1.0F;
  }
  MOIETY_SHARED void store(const void* row, const Pack<kPackWidth>& /*pack*/) const { load(row); }
};

// Wiring has `lane`, `lanes`, `warp_results` (kMostLanes / kWarpLanes shared floats), `sync()`
// and `shuffle_xor(value, distance)`.
template <class Storage, class Wiring>
struct LaneTeam {
  Wiring wiring;

  MOIETY_SHARED Storage* row(const Matrix& matrix, int64_t index) const {
    return static_cast<Storage*>(matrix.data) + index * matrix.stride;
  }

  MOIETY_SHARED void each(int64_t width, const auto& body) const { walk(width, body, body); }

  MOIETY_SHARED float sum(int64_t width, const auto& body) const {
    return reduce(width, body, 0, [](float a, float b) { return a + b; });
  }

  MOIETY_SHARED float max(int64_t width, const auto& body) const {
    return reduce(width, body, -kernels::kInfinity, [](float a, float b) { return fmaxf(a, b); });
  }

  MOIETY_SHARED void each_index(int64_t count, const auto& body) const {
#ifdef __CUDA_ARCH__
#pragma unroll 1  // most lanes go round once, and unrolling would first divide to find that out
#endif
    for (int64_t index = wiring.lane; index < count; index += wiring.lanes) body(index);
  }

  MOIETY_SHARED void split(int64_t count, int64_t width, const auto& body) const {
    const int log = log_of_lanes(width, wiring.lanes);
    LaneTeam part = *this;
    part.wiring.lanes = 1 << log;
    part.wiring.lane = wiring.lane & (part.wiring.lanes - 1);
#ifdef __CUDA_ARCH__
#pragma unroll 1
#endif
    for (int64_t index = wiring.lane >> log; index < count; index += wiring.lanes >> log) {
      body(part, index);
    }
  }

  template <class T>
  MOIETY_SHARED void set(T* target, T value) const {
    if (wiring.lane == 0) *target = value;
  }

  MOIETY_SHARED void sync() const { wiring.sync(); }

  // Alignment is settled once for the pass. A test at each access would make each load wait for
  // the one before it. Either way a column has the same lane.
  MOIETY_SHARED void walk(int64_t width, const auto& probed, const auto& body) const {
    const int64_t packs = width / kPackWidth;
    if (wiring.lane < packs) {
      uintptr_t bits = 0;
      probed(AddressProbe{{0}, &bits});
      if (bits % sizeof(Quad) == 0) {
        each_index(packs, [&](int64_t pack) { body(AtQuads{{pack * kPackWidth}}); });
      } else {
        each_index(packs, [&](int64_t pack) { body(AtElements<kPackWidth>{{pack * kPackWidth}}); });
      }
    }
    each_index(width % kPackWidth,
               [&](int64_t i) { body(AtElements<1>{{packs * kPackWidth + i}}); });
  }

  // Every lane ends with the same bits, so branches on the result never split a team.
  MOIETY_SHARED float reduce(int64_t width, const auto& body, float result,
                             const auto& join) const {
    walk(width, body, [&](auto at) {
      const auto pack = body(at);
      for (const float element : pack.v) result = join(result, element);
    });
    for (auto distance = static_cast<int>(smaller(wiring.lanes, kWarpLanes) / 2); distance > 0;
         distance /= 2) {
      result = join(result, wiring.shuffle_xor(result, distance));
    }
    if (wiring.lanes <= kWarpLanes) return result;
    sync();  // the previous reduction's results may still be being read
    if (wiring.lane % kWarpLanes == 0) wiring.warp_results[wiring.lane / kWarpLanes] = result;
    sync();
    result = wiring.warp_results[0];
    for (int warp = 1; warp < wiring.lanes / kWarpLanes; ++warp) {
      result = join(result, wiring.warp_results[warp]);
    }
    return result;
  }
};

}  // namespace moiety::cuda
