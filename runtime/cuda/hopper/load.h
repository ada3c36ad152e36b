// The warps that fill the stages: by TMA, and with cp.async for rows that are gathered.
#pragma once

#include <cute/arch/copy_sm80.hpp>
#include <cute/arch/copy_sm90_tma.hpp>

#include "runtime/cuda/hopper/pipeline.h"

namespace moiety::cuda::hopper {

struct Corner {
  int x, y, z = 0, w = 0;
};

// A box that ends with its group, so that TMA fills the rest with zeros. See kRaggedRows.
__device__ inline Corner rows_corner(const Tile& tile, int column, int row) {
  const int rows = clamped(tile.rows - row, kBox);
  return {column, kRaggedRows - rows, kRaggedRows, tile.first_row + row + rows};
}

template <Form kForm>
class Loader {
 public:
  __device__ Loader(const Problem& problem, Shared<kForm>& shared)
      : problem_(problem), shared_(shared), warp_(warp() - kMmaWarps) {}

  __device__ void run() {
    if (!gathers() && warp_ > 0) return;
    Tile tile{};
    for (TileWalk walk = own_tiles(); walk.next(problem_.groups, tile);) {
      const int steps = ((kSumsRows ? tile.rows : problem_.k) + kTileK - 1) / kTileK;
      if (gathers()) look_up(tile, 0);
      for (int step = 0; step < steps; ++step, at_.advance()) {
        if (gathers() && (kSumsRows || step == 0)) share_sources();
        if (gathers() && kSumsRows) look_up(tile, step + 1);
        shared_.stage_free[at_.slot].wait(at_.phase ^ 1U);
        if (leads()) {
          shared_.work[at_.slot] = {steps, tile.height};
          load_boxes(tile, step);
        }
        __syncwarp();
        if (gathers()) gather(tile, step);
      }
    }
    shared_.stage_free[at_.slot].wait(at_.phase ^ 1U);
    if (leads()) {
      shared_.work[at_.slot] = {0, 0};
      shared_.stage_full[at_.slot].arrive();
    }
    if (gathers()) shared_.stage_full[at_.slot].arrive();
  }

 private:
  static constexpr bool kSumsRows = Traits<kForm>::kSumsRows;
  // A gathered row of a stage takes so many lanes, with 16 bytes each.
  static constexpr int kLanesInRow = (kSumsRows ? kTileM : kTileK) / 8;
  static constexpr int kRowsInPass = 32 / kLanesInRow;
  static constexpr int kOwnRows = (kSumsRows ? kTileK : kTileM) / kLoadWarps;
  static constexpr int kPasses = kOwnRows / kRowsInPass;
  static constexpr uint32_t kNoRow = ~0U;

  __device__ bool gathers() const { return problem_.gather.order != nullptr; }
  __device__ bool leads() const { return warp_ == 0 && lane() == 0; }
  __device__ uint64_t* barrier() const {
    return reinterpret_cast<uint64_t*>(&shared_.stage_full[at_.slot]);
  }

  __device__ Corner corner_of_a(const Tile& tile, int step, int box) const {
    const int m = tile.m * kTileM + box * kBox;
    return kSumsRows ? rows_corner(tile, m, step * kTileK) : rows_corner(tile, step * kTileK, m);
  }

  __device__ Corner corner_of_b(const Tile& tile, int step, int box) const {
    const int k = step * kTileK;
    const int n = tile.n * kTileN + box * kBox;
    if (kSumsRows) return rows_corner(tile, n, k);
    if (kForm == Form::kInputGradient) return {n, k, tile.group};
    if (problem_.swiglu.pass != SwiGluEpilogue::Pass::kForward) return {k, n, tile.group};
    // The tile's left half is gate inputs, and its right half their values.
    return {k, box / 2 * problem_.n + tile.n * (kTileN / 2) + box % 2 * kBox, tile.group};
  }

  __device__ void load_boxes(const Tile& tile, int step) const {
    constexpr auto kHint = static_cast<uint64_t>(cute::TMA::CacheHintSm90::EVICT_NORMAL);
    auto& stage = shared_.stages[at_.slot];
    const auto load = [&](const CUtensorMap& map, void* to, Corner at) {
      cute::SM90_TMA_LOAD_4D::copy(&map, barrier(), kHint, to, at.x, at.y, at.z, at.w);
    };
    const int boxes_of_b = problem_.thin ? 1 : kBoxesOfB;
    shared_.stage_full[at_.slot].arrive_and_expect_tx(((gathers() ? 0 : kBoxesOfA) + boxes_of_b) *
                                                      kBoxBytes);
    if (!gathers()) {
      for (int box = 0; box < kBoxesOfA; ++box)
        load(problem_.a, stage.a[box], corner_of_a(tile, step, box));
    }
    if (!tile.multicast || problem_.thin) {
      for (int box = 0; box < boxes_of_b; ++box)
        load(problem_.b, stage.b[box], corner_of_b(tile, step, box));
      return;
    }
    constexpr int kOwnBoxes = kBoxesOfB / kClusterSize;
    for (int own = 0; own < kOwnBoxes; ++own) {
      const int box = static_cast<int>(blockIdx.x % kClusterSize) * kOwnBoxes + own;
      const Corner at = corner_of_b(tile, step, box);
      cute::SM90_TMA_LOAD_MULTICAST_4D::copy(&problem_.b, barrier(), (1U << kClusterSize) - 1,
                                             kHint, stage.b[box], at.x, at.y, at.z, at.w);
    }
  }

  // The lanes share out their warp's rows.
  __device__ void look_up(const Tile& tile, int step) {
#pragma unroll
    for (int i = 0; i < kOwnRows / 32; ++i) {
      const int row =
          (kSumsRows ? step * kTileK : tile.m * kTileM) + warp_ * kOwnRows + 32 * i + lane();
      choices_[i] = row < tile.rows ? __ldg(problem_.gather.order + tile.first_row + row) : -1;
    }
  }

  __device__ void share_sources() {
#pragma unroll
    for (int i = 0; i < kOwnRows / 32; ++i) {
      const uint32_t source =
          choices_[i] < 0 ? kNoRow : choices_[i] / problem_.gather.top_k * problem_.gather.stride;
#pragma unroll
      for (int pass = 0; pass < kLanesInRow; ++pass) {
        sources_[i * kLanesInRow + pass] =
            __shfl_sync(~0U, source, pass * kRowsInPass + lane() / kLanesInRow);
      }
    }
  }

  // What is past the group's last row, or the rows' last column, becomes zeros.
  __device__ void gather(const Tile& tile, int step) const {
    const int unit = lane() % kLanesInRow;
    const int column = (kSumsRows ? tile.m * kTileM : step * kTileK) + 8 * unit;
    const bool inside = column < (kSumsRows ? problem_.groups.m : problem_.k);
    const uint4* from = problem_.gather.values + column / 8;
    asm("" : "+l"(from));  // or each row's address would add the column again
    std::byte* box = shared_.stages[at_.slot].a[unit / 8] + warp_ * kOwnRows * kBoxRowBytes;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int row = pass * kRowsInPass + lane() / kLanesInRow;
      cute::SM80_CP_ASYNC_CACHEGLOBAL_ZFILL<uint4>::copy(
          from[sources_[pass]],
          reinterpret_cast<uint4*>(box + row * kBoxRowBytes)[(unit ^ row) & 7],
          inside && sources_[pass] != kNoRow);
    }
    cutlass::arch::cpasync_barrier_arrive_noinc(barrier());
  }

  const Problem& problem_;
  Shared<kForm>& shared_;
  int warp_;
  Cursor at_;
  int choices_[kOwnRows / 32]{};
  uint32_t sources_[kPasses]{};  // where each of this lane's rows starts, in units of 16 bytes
};

}  // namespace moiety::cuda::hopper
