// CUDA's team: 1 to 256 threads ("lanes") that share a row. See kernels/team.h.
// Nothing here needs nvcc, so tests run the same code on the CPU with other Wiring.
#pragma once

#include "runtime/core/stream.h"
#include "runtime/kernels/team.h"

namespace moiety::cuda {

inline constexpr int kWarpLanes = 32;
inline constexpr int kMostLanes = 256;
inline constexpr int kPackWidth = 8;  // one 16-byte access of bf16, or two of fp32

// A team wider than a warp is a whole block, since it needs the block's barrier.
struct BlockShape {
  int lanes = 1;
  int teams = 1;
  int64_t blocks = 0;

  explicit BlockShape(const Grid& grid) {
    while (lanes < kMostLanes && int64_t{lanes} * kPackWidth < grid.width) lanes *= 2;
    teams = lanes > kWarpLanes ? 1 : 4 * kWarpLanes / lanes;
    blocks = divide_up(grid.rows, teams);
  }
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

// kCount columns. Rows that are not aligned for Quads are read one element at a time, but keep
// the same lanes.
template <int kCount>
struct At {
  int64_t column;

  template <class T>
  static MOIETY_SHARED bool in_quads(const T* address) {
    return kCount == kPackWidth && reinterpret_cast<uintptr_t>(address) % sizeof(Quad) == 0;
  }

  template <class T>
  MOIETY_SHARED Pack<kCount> load(const T* row) const {
    constexpr int kPerQuad = sizeof(Quad) / sizeof(T);
    const T* from = row + column;
    if (!in_quads(from)) return Pack<kCount>::of([&](int i) { return widen(from[i]); });
    T values[kPackWidth];
    for (int first = 0; first < kPackWidth; first += kPerQuad) {
      const Quad quad = *reinterpret_cast<const Quad*>(from + first);
      memcpy(values + first, &quad, sizeof quad);
    }
    return Pack<kCount>::of([&](int i) { return widen(values[i]); });
  }

  template <class T>
  MOIETY_SHARED void store(T* row, const Pack<kCount>& pack) const {
    constexpr int kPerQuad = sizeof(Quad) / sizeof(T);
    T* to = row + column;
    T values[kPackWidth] = {};
    for (int i = 0; i < kCount; ++i) values[i] = narrow<T>(pack.v[i]);
    if (!in_quads(to)) {
      for (int i = 0; i < kCount; ++i) to[i] = values[i];
      return;
    }
    for (int first = 0; first < kPackWidth; first += kPerQuad) {
      Quad quad;
      memcpy(&quad, values + first, sizeof quad);
      *reinterpret_cast<Quad*>(to + first) = quad;
    }
  }

  MOIETY_SHARED Pack<kCount> fill(float value) const { return value; }
  MOIETY_SHARED Pack<kCount> columns() const {
    return Pack<kCount>::of([&](int i) { return static_cast<float>(column + i); });
  }
};

// Wiring has `lane`, `lanes`, `warp_results` (kMostLanes / kWarpLanes shared floats), `sync()`
// and `shuffle_xor(value, distance)`.
template <class Storage, class Wiring>
struct LaneTeam {
  Wiring wiring;

  MOIETY_SHARED Storage* row(const Matrix& matrix, int64_t index) const {
    return static_cast<Storage*>(matrix.data) + index * matrix.stride;
  }

  MOIETY_SHARED void each(int64_t width, const auto& body) const {
    const int64_t packs = width / kPackWidth;
    each_index(packs, [&](int64_t pack) { body(At<kPackWidth>{pack * kPackWidth}); });
    each_index(width % kPackWidth, [&](int64_t i) { body(At<1>{packs * kPackWidth + i}); });
  }

  MOIETY_SHARED float sum(int64_t width, const auto& body) const {
    return reduce(width, body, 0, [](float a, float b) { return a + b; });
  }

  MOIETY_SHARED float max(int64_t width, const auto& body) const {
    return reduce(width, body, -kernels::kInfinity, [](float a, float b) { return fmaxf(a, b); });
  }

  MOIETY_SHARED void each_index(int64_t count, const auto& body) const {
    for (int64_t index = wiring.lane; index < count; index += wiring.lanes) body(index);
  }

  template <class T>
  MOIETY_SHARED void set(T* target, T value) const {
    if (wiring.lane == 0) *target = value;
  }

  MOIETY_SHARED void sync() const { wiring.sync(); }

  // Every lane ends with the same bits, so branches on the result never split a team.
  MOIETY_SHARED float reduce(int64_t width, const auto& body, float result,
                             const auto& join) const {
    each(width, [&](auto at) {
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
