// The warps that take each tile's result to global memory, while the next tile is multiplied.
#pragma once

#include "runtime/cuda/hopper/pipeline.h"
#include "runtime/cuda/lane_team.h"
#include "runtime/kernels/gating.h"

namespace moiety::cuda::hopper {

using Values = Pack<kPackWidth>;

__device__ inline Values widened(const uint4& quad) {
  const uint32_t words[] = {quad.x, quad.y, quad.z, quad.w};
  return Values::of([&](int i) {
    return __uint_as_float(i % 2 == 0 ? words[i / 2] << 16U : words[i / 2] & 0xFFFF0000U);
  });
}

__device__ inline uint4 narrowed(const Values& values) {
  const float* v = values.v;
  return {narrow_pair(v[0], v[1]), narrow_pair(v[2], v[3]), narrow_pair(v[4], v[5]),
          narrow_pair(v[6], v[7])};
}

// Eight columns of consecutive rows of a bf16 matrix.
class Strip {
 public:
  __device__ Strip(const Matrix& matrix, int row, int column)
      : step_(static_cast<int>(matrix.stride) / kPackWidth),
        first_(static_cast<uint4*>(matrix.data) + int64_t{row} * step_ + column / kPackWidth) {}

  __device__ uint4* operator[](int row) const { return first_ + int64_t{row} * step_; }

 private:
  int step_;
  uint4* first_;
};

__device__ inline void add_in_l2(uint4* to, const uint4& quad) {
  asm volatile("red.global.add.noftz.v4.bf16x2 [%0], {%1, %2, %3, %4};" ::"l"(to), "r"(quad.x),
               "r"(quad.y), "r"(quad.z), "r"(quad.w));
}

__device__ inline void add_in_l2(float* to, const float4& quad) {
  asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(to), "f"(quad.x), "f"(quad.y),
               "f"(quad.z), "f"(quad.w));
}

// In bf16, segment s of piece h is all of the tile's row 16 · (s / 8) + 8h + s % 8. In fp32, pieces
// 2h and 2h + 1 have that row's halves; or if transposed, segment s of piece p is column 64p + s.
template <Form kForm>
class Storer {
 public:
  __device__ Storer(const Problem& problem, Shared<kForm>& shared)
      : problem_(problem), shared_(shared), warp_(warp() - kMmaWarps - kLoadWarps) {}

  __device__ void run() {
    for (TileWalk walk = own_tiles(); walk.next(problem_.groups, tile_);) {
#pragma unroll 1
      for (piece_ = 0; piece_ < T::kPieces; ++piece_, phase_ ^= 1U) {
        if constexpr (T::kSumsRows) {
          add_to_gradient();
        } else if (problem_.swiglu.pass == SwiGluEpilogue::Pass::kNone) {
          store_rows();
        } else if constexpr (kForm == Form::kForward) {
          apply_swiglu();
        } else {
          go_back_through_swiglu();
        }
        __syncwarp();
        if (lane() == 0) shared_.piece_free.arrive();
      }
    }
  }

 private:
  using T = Traits<kForm>;
  // The warps take a piece's batches in turn. A batch's segments are consecutive rows.
  static constexpr int kBatch = 4;
  static constexpr int kBatches = kSegments / kBatch;

  __device__ void wait_for_piece() const { shared_.piece_full.wait(phase_); }

  __device__ const uint4* segment(int batch, int i) const {
    return reinterpret_cast<const uint4*>(shared_.piece + (batch * kBatch + i) * T::kPitch);
  }
  static __device__ int row_in_tile(int batch, int half) {
    return (batch >> 1) * 16 + 8 * half + (batch & 1) * kBatch;
  }
  __device__ int first_row() const { return tile_.first_row + tile_.m * kTileM; }

  // The batch of the warp's i-th segment, for lane i.
  __device__ int batch_of_lane() const { return lane() / kBatch * kStoreWarps + warp_; }

  __device__ float gate_of_lane() const {
    const SwiGluEpilogue& swiglu = problem_.swiglu;
    const int row = row_in_tile(batch_of_lane(), piece_) + lane() % kBatch;
    if (swiglu.gates == nullptr || row >= tile_.height) return 1;
    return swiglu.gates[swiglu.order[first_row() + row]];
  }

  __device__ void store_rows() const {
    const int column = tile_.n * kTileN + kPackWidth * lane();
    const Strip c(problem_.c, first_row(), column);
    wait_for_piece();
    if (column >= problem_.n) return;
#pragma unroll 2
    for (int batch = warp_; batch < kBatches; batch += kStoreWarps) {
      const int row = row_in_tile(batch, piece_);
      uint4 quads[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) quads[i] = segment(batch, i)[lane()];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const bool wanted = row + i < tile_.height;
        if (wanted && problem_.accumulate) add_in_l2(c[row + i], quads[i]);
        if (wanted && !problem_.accumulate) __stcs(c[row + i], quads[i]);
      }
    }
  }

  // Half a warp takes a row.
  __device__ void apply_swiglu() const {
    const SwiGluEpilogue& swiglu = problem_.swiglu;
    const int unit = lane() % 16;
    const int column = tile_.n * (kTileN / 2) + kPackWidth * unit;
    const int height = column < problem_.n ? tile_.height : 0;
    const Strip activation(swiglu.activation, first_row(), column);
    const Strip gate_inputs(swiglu.projected, first_row(), column);
    const Strip values(swiglu.projected, first_row(), problem_.n + column);
    const float gates = gate_of_lane();
    wait_for_piece();
#pragma unroll 1
    for (int batch = warp_, done = 0; batch < kBatches; batch += kStoreWarps, done += kBatch) {
#pragma unroll
      for (int pair = 0; pair < kBatch; pair += 2) {
        const int i = pair + lane() / 16;
        const int row = row_in_tile(batch, piece_) + i;
        const uint4 gate = segment(batch, i)[unit];
        const uint4 value = segment(batch, i)[16 + unit];
        const float scale = __shfl_sync(~0U, gates, done + i);
        const uint4 out = narrowed(kernels::swiglu(widened(gate), widened(value), scale));
        if (row < height) __stcs(activation[row], out);
        if (row < height && swiglu.projected.present()) {
          __stcs(gate_inputs[row], gate);
          __stcs(values[row], value);
        }
      }
    }
  }

  // Lane 8i gets the warp's sum of values[i].
  static __device__ float sums_over_warp(const float (&values)[kBatch]) {
    const auto fold = [](float low, float high, int distance) {
      const bool upper = (lane() & distance) != 0;
      return (upper ? high : low) + __shfl_xor_sync(~0U, upper ? low : high, distance);
    };
    float sum = fold(fold(values[0], values[2], 16), fold(values[1], values[3], 16), 8);
    for (int distance = 4; distance > 0; distance /= 2) sum += __shfl_xor_sync(~0U, sum, distance);
    return sum;
  }

  // Each row's up-projection is loaded a batch ahead.
  __device__ void go_back_through_swiglu() const {
    static_assert(SwiGluEpilogue::kColumnsInPart == kTileN);
    const SwiGluEpilogue& swiglu = problem_.swiglu;
    const int column = tile_.n * kTileN + kPackWidth * lane();
    const int height = column < problem_.n ? tile_.height : 0;
    const Strip activation(swiglu.activation, first_row(), column);
    const Strip gate_inputs(swiglu.projected, first_row(), column);
    const Strip values(swiglu.projected, first_row(), problem_.n + column);
    uint4 ahead[kBatch][2]{};
    const auto load = [&](int batch, int i) {
      const int row = row_in_tile(batch, piece_) + i;
      if (row >= height) return;
      ahead[i][0] = __ldcg(gate_inputs[row]);
      ahead[i][1] = __ldcg(values[row]);
    };
#pragma unroll
    for (int i = 0; i < kBatch; ++i) load(warp_, i);
    const float gates = gate_of_lane();
    wait_for_piece();
#pragma unroll 1
    for (int batch = warp_, done = 0; batch < kBatches; batch += kStoreWarps, done += kBatch) {
      const int row = row_in_tile(batch, piece_);
      float dscales[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const Values gate = widened(ahead[i][0]);
        const Values value = widened(ahead[i][1]);
        load(batch + kStoreWarps, i);
        const auto found = kernels::swiglu_gradients(gate, value, __shfl_sync(~0U, gates, done + i),
                                                     widened(segment(batch, i)[lane()]));
        const uint4 results[] = {narrowed(found.dgate), narrowed(found.dvalue),
                                 narrowed(found.out)};
        float dscale = 0;
        for (const float share : found.dscale.v) dscale += share;
        dscales[i] = row + i < height ? dscale : 0;
        if (row + i < height) {
          __stcs(gate_inputs[row + i], results[0]);
          __stcs(values[row + i], results[1]);
          __stcs(activation[row + i], results[2]);
        }
      }
      const float dscale = sums_over_warp(dscales);
      if (const int own = row + lane() / 8;
          swiglu.dgate_parts.present() && lane() % 8 == 0 && own < tile_.height) {
        swiglu.dgate_parts.fp32_row(first_row() + own)[tile_.n] = dscale;
      }
    }
  }

  struct Run {
    float* start;
    int count;
  };

  __device__ Run gradient_run(int batch, int i, int piece) const {
    float* of_group =
        problem_.c.fp32_row(0) + int64_t{tile_.group} * problem_.groups.m * problem_.n;
    if constexpr (kForm == Form::kTransposedGradient) {
      const int row = tile_.n * kTileN + piece * kSegments + batch * kBatch + i;
      return {of_group + row * problem_.c.stride + tile_.m * kTileM,
              batch < kBatches && row < problem_.n ? tile_.height : 0};
    } else {
      const int row = row_in_tile(batch, piece / 2) + i;
      const int column = tile_.n * kTileN + piece % 2 * (kTileN / 2);
      return {of_group + (tile_.m * kTileM + row) * problem_.c.stride + column,
              row < tile_.height ? clamped(problem_.n - column, kTileN / 2) : 0};
    }
  }

  // L2 does the adding. Each element has one writer, so the bits are those of an ordinary sum.
  __device__ void add_to_gradient() const {
    wait_for_piece();
#pragma unroll 2
    for (int batch = warp_; batch < kBatches; batch += kStoreWarps) {
      float4 sums[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i)
        sums[i] = reinterpret_cast<const float4*>(segment(batch, i))[lane()];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const Run run = gradient_run(batch, i, piece_);
        if (4 * lane() < run.count) add_in_l2(run.start + 4 * lane(), sums[i]);
      }
    }
  }

  const Problem& problem_;
  Shared<kForm>& shared_;
  int warp_;
  Tile tile_{};
  int piece_ = 0;
  uint32_t phase_ = 0;
};

}  // namespace moiety::cuda::hopper
