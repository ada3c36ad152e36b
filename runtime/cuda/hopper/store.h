// Taking each tile's result from shared memory to global memory.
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
      : problem_(problem),
        shared_(shared),
        first_batch_((T::kStoresItself ? warp() : warp() - kMmaWarps - kLoadWarps) * kOwnBatches) {}

  // For warps that only store, while the next tile is multiplied.
  __device__ void run() {
    Tile tile{};
    for (TileWalk walk = own_tiles(); walk.next(problem_.groups, tile);) {
      begin(tile);
#pragma unroll 1
      for (int piece = 0; piece < T::kPieces; ++piece, phase_ ^= 1U) {
        store(piece);
        __syncwarp();
        if (lane() == 0) shared_.piece_free.arrive();
      }
    }
  }

  __device__ void begin(const Tile& tile) {
    tile_ = tile;
    if constexpr (!T::kSumsRows) {
#pragma unroll
      for (int piece = 0; piece < 2; ++piece) gates_[piece] = gate_of_lane(piece);
    }
  }

  // Has L2 fetch the warp's rows of the up-projection, which backward will read.
  __device__ void prefetch() const {
    const int row = 2 * kBatch * first_batch_ + lane() / 2;
    const int column = tile_.n * kTileN;
    if (problem_.swiglu.pass != SwiGluEpilogue::Pass::kBackward || row >= tile_.height) return;
    const Strip from(problem_.swiglu.projected, first_row(), lane() % 2 * problem_.n + column);
#pragma unroll
    for (int box = 0; box < kBoxesOfB; ++box) {
      if (column + box * kBox < problem_.n)
        asm volatile("prefetch.global.L2 [%0];" ::"l"(from[row] + box * kBox / kPackWidth));
    }
  }

  // Stores the warp's part of a piece.
  __device__ void store(int piece) {
    using Pass = SwiGluEpilogue::Pass;
    piece_ = piece;
    if constexpr (T::kSumsRows) {
      add_to_gradient();
    } else if (T::kWeightsAreTransposed && problem_.swiglu.pass == Pass::kForward) {
      apply_swiglu();
    } else if (T::kStoresItself && problem_.swiglu.pass == Pass::kBackward) {
      go_back_through_swiglu();
    } else {
      store_rows();
    }
  }

 private:
  using T = Traits<kForm>;
  // A batch's segments are consecutive rows. A multiplying warp's batches are those that it wrote.
  static constexpr int kBatch = 4;
  static constexpr int kOwnBatches =
      kSegments / kBatch / (T::kStoresItself ? kMmaWarps : kStoreWarps);

  __device__ void wait_for_piece() const {
    if constexpr (!T::kStoresItself) shared_.piece_full.wait(phase_);
  }

  __device__ const uint4* segment(int batch, int i) const {
    return reinterpret_cast<const uint4*>(shared_.piece + (batch * kBatch + i) * T::kPitch);
  }
  static __device__ int row_in_tile(int batch, int half) {
    return (batch >> 1) * 16 + 8 * half + (batch & 1) * kBatch;
  }
  __device__ int first_row() const { return tile_.first_row + tile_.m * kTileM; }

  // Lane i has that of the warp's i-th segment.
  __device__ float gate_of_lane(int piece) const {
    const SwiGluEpilogue& swiglu = problem_.swiglu;
    const int row =
        row_in_tile(first_batch_ + lane() / kBatch % kOwnBatches, piece) + lane() % kBatch;
    if (swiglu.gates == nullptr || row >= tile_.height) return 1;
    return swiglu.gates[swiglu.order[first_row() + row]];
  }
  __device__ float gate_of(int batch, int i) const {
    return __shfl_sync(~0U, piece_ == 0 ? gates_[0] : gates_[1],
                       (batch - first_batch_) * kBatch + i);
  }

  // Half a warp has a run of the next product's row, which has `width` columns.
  __device__ void store_in_fp8(const uint4& quad, int row, int column, int width,
                               bool wanted) const {
    const Values values = widened(quad);
    float largest = 0;
    for (const float value : values.v) largest = fmaxf(largest, fabsf(value));
    for (int distance = 8; distance > 0; distance /= 2)
      largest = fmaxf(largest, __shfl_xor_sync(~0U, largest, distance));
    if (!wanted) return;
    const float scale = fp8_scale(largest);
    const int64_t at = int64_t{first_row() + row} * width + column;
    EightCodes::of(values.v, scale).store(problem_.swiglu.fp8.codes + at);
    if (lane() % 16 == 0) problem_.swiglu.fp8.scales[static_cast<uint64_t>(at) / kFp8Block] = scale;
  }
  __device__ bool gives_fp8() const { return kForm == Form::kFp8 && problem_.swiglu.fp8.present(); }

  __device__ void store_rows() const {
    const int column = tile_.n * kTileN + kPackWidth * lane();
    const Strip c(problem_.c, first_row(), column);
    wait_for_piece();
    if (column >= problem_.n) return;
#pragma unroll 2
    for (int batch = first_batch_; batch < first_batch_ + kOwnBatches; ++batch) {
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
    wait_for_piece();
#pragma unroll 1
    for (int batch = first_batch_; batch < first_batch_ + kOwnBatches; ++batch) {
#pragma unroll
      for (int pair = 0; pair < kBatch; pair += 2) {
        const int i = pair + lane() / 16;
        const int row = row_in_tile(batch, piece_) + i;
        const uint4 gate = segment(batch, i)[unit];
        const uint4 value = segment(batch, i)[16 + unit];
        const float scale = gate_of(batch, i);
        const uint4 out = narrowed(kernels::swiglu(widened(gate), widened(value), scale));
        if (gives_fp8()) {
          store_in_fp8(out, row, column, problem_.n, row < height);
        } else if (row < height) {
          __stcs(activation[row], out);
        }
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
      if (row >= height || batch == first_batch_ + kOwnBatches) return;
      ahead[i][0] = __ldcg(gate_inputs[row]);
      ahead[i][1] = __ldcg(values[row]);
    };
#pragma unroll
    for (int i = 0; i < kBatch; ++i) load(first_batch_, i);
#pragma unroll 1
    for (int batch = first_batch_; batch < first_batch_ + kOwnBatches; ++batch) {
      const int row = row_in_tile(batch, piece_);
      float dscales[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const Values gate = widened(ahead[i][0]);
        const Values value = widened(ahead[i][1]);
        load(batch + 1, i);
        const auto found = kernels::swiglu_gradients(gate, value, gate_of(batch, i),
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
        if (gives_fp8()) {
          store_in_fp8(results[0], row + i, column, 2 * problem_.n, row + i < height);
          store_in_fp8(results[1], row + i, problem_.n + column, 2 * problem_.n, row + i < height);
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
              row < problem_.n ? tile_.height : 0};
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
    for (int batch = first_batch_; batch < first_batch_ + kOwnBatches; ++batch) {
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
  int first_batch_;
  Tile tile_{};
  float gates_[2]{};
  int piece_ = 0;
  uint32_t phase_ = 0;
};

}  // namespace moiety::cuda::hopper
