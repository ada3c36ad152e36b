// CUDA's team: 1 to 256 threads ("lanes") that share a row. See kernels/team.h.
// Nothing here needs nvcc, so tests run the same code on the CPU with other Wiring.
#pragma once

#include "runtime/core/stream.h"
#include "runtime/cuda/held_packs.h"

namespace moiety::cuda {

inline constexpr int kWarpLanes = 32;
inline constexpr int kMostLanes = 256;
inline constexpr int kMostWarps = kMostLanes / kWarpLanes;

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

  bool can_hold(const kernels::Runs& runs) const {
    const int log = log_of_lanes(runs.width, lanes);
    return runs.aligned && kernels::are_aligned(runs.width, runs.stride) &&
           runs.width <= kPackWidth << log && runs.count <= lanes >> log;
  }
};

// Wiring has `lane`, `lanes`, `warp_results` (2 · kMostWarps shared floats), `sync()`,
// `multiply`, `shuffle_xor(value, distance)`, and `shuffle_xor_together` for all of a warp's lanes
// that are left. With `kHolds`, BlockShape::can_hold is true of the kernel's runs.
template <class Storage, class Wiring, bool kHolds = false>
struct LaneTeam {
  Wiring wiring;

  MOIETY_SHARED Storage* row(const Matrix& matrix, int64_t index) const {
    return static_cast<Storage*>(matrix.data) + index * matrix.stride;
  }

  MOIETY_SHARED void each(int64_t width, const auto& body) const { walk(width, body, body); }

  MOIETY_SHARED float sum(int64_t width, const auto& body) const {
    return reduce(width, body, Sum::kNeutral, Sum{});
  }

  MOIETY_SHARED float max(int64_t width, const auto& body) const {
    return reduce(width, body, Largest::kNeutral, Largest{});
  }

  MOIETY_SHARED void hold(const kernels::Runs& runs, const auto& body) const {
    if constexpr (kHolds) {
      const int log = runs.count == 1 ? 0 : log_of_lanes(runs.width, wiring.lanes);
      const int run = runs.count == 1 ? 0 : wiring.lane >> log;
      const int column = (wiring.lane - (run << log)) * kPackWidth;
      body(HeldPacks<LaneTeam>{
          *this, {{{column}}, run * runs.stride}, run < runs.count && column < runs.width});
    } else {
      body(kernels::Rereading<LaneTeam>{*this, runs});
    }
  }

  MOIETY_SHARED float sum_of_runs(const kernels::Runs& runs, const auto& body) const {
    float result = 0;
    split(runs.count, runs.width, [&](const LaneTeam& part, int64_t run) {
      const auto term = [&](auto at) { return body(kernels::in_run(at, run * runs.stride)); };
      part.walk(runs.width, term, [&](auto at) { result = term(at).joined(result, Sum{}); });
    });
    return across(result, Sum{});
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

  MOIETY_SHARED void each_row(int64_t count, const auto& body) const {
    split(count, int64_t{kWarpLanes} * kPackWidth, body);
  }

  MOIETY_SHARED void multiply(const Gemm& product) const {
    wiring.template multiply<std::is_same_v<Storage, float>>(product);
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
        each_index(packs, [&](int64_t pack) {
#ifdef __CUDA_ARCH__
#pragma unroll 1  // or this rare path would set how many registers the kernel takes
#endif
          for (int i = 0; i < kPackWidth; ++i) body(AtElement{{pack * kPackWidth + i}});
        });
      }
    }
    each_index(width % kPackWidth, [&](int64_t i) { body(AtElement{{packs * kPackWidth + i}}); });
  }

  MOIETY_SHARED float reduce(int64_t width, const auto& body, float result,
                             const auto& join) const {
    walk(width, body, [&](auto at) { result = body(at).joined(result, join); });
    return across(result, join);
  }

  MOIETY_SHARED float across(float value, const auto& join, bool in_step = false) const {
    float values[1] = {value};
    join_lanes(values, join, in_step);
    return values[0];
  }

  // Every lane ends with the same bits, so branches on a result never split a team. `in_step` says
  // that the warp's other teams come here too, or end.
  template <int kCount, class Join>
  MOIETY_SHARED void join_lanes(float (&values)[kCount], const Join& join, bool in_step) const {
    if (in_step || wiring.lanes >= kWarpLanes) {
      for (int distance = kWarpLanes / 2; distance > 0; distance /= 2) {
        if (distance >= wiring.lanes) continue;
        for (float& value : values)
          value = join(value, wiring.shuffle_xor_together(value, distance));
      }
    } else {
      for (int distance = wiring.lanes / 2; distance > 0; distance /= 2) {
        for (float& value : values) value = join(value, wiring.shuffle_xor(value, distance));
      }
    }
    if (wiring.lanes <= kWarpLanes) return;
    sync();  // the previous reduction's results may still be being read
    for (int i = 0; i < kCount; ++i) {
      float* results = wiring.warp_results + i * kMostWarps;
      if (wiring.lane % kWarpLanes == 0) results[wiring.lane / kWarpLanes] = values[i];
      // For the warps that this team lacks.
      if (wiring.lane < kMostWarps && wiring.lane * kWarpLanes >= wiring.lanes)
        results[wiring.lane] = Join::kNeutral;
    }
    sync();
    for (int i = 0; i < kCount; ++i) {
      const float* results = wiring.warp_results + i * kMostWarps;
      values[i] = results[0];
      for (int warp = 1; warp < kMostWarps; ++warp) values[i] = join(values[i], results[warp]);
    }
  }
};

}  // namespace moiety::cuda
