// The two warps that add FP8's scales to the stages.
#pragma once

#include "runtime/cuda/hopper/pipeline.h"

namespace moiety::cuda::hopper {

class ScaleLoader {
 public:
  __device__ ScaleLoader(const Problem& problem, Shared<Form::kFp8>& shared)
      : problem_(problem), shared_(shared), thread_(static_cast<int>(threadIdx.x) % kThreads) {}

  __device__ void run() {
    Tile tile{};
    for (TileWalk walk = own_tiles(); walk.next(problem_.groups, tile);) {
      const int steps = steps_of(problem_, tile);
      const float* sources[] = {of_row(tile, thread_, steps),
                                of_row(tile, thread_ + kThreads, steps), of_half(tile, steps)};
#pragma unroll 1
      for (int step = 0; step < steps; ++step, at_.advance()) {
        BFloat16 found[3];
#pragma unroll
        for (int i = 0; i < 3; ++i)
          found[i] = from_float<BFloat16>(sources[i] == nullptr ? 0 : __ldg(sources[i] + step));
        shared_.stage_free[at_.slot].wait(at_.phase ^ 1U);
        Scales& scales = shared_.scales[at_.slot];
        scales.of_rows[thread_] = found[0];
        scales.of_rows[thread_ + kThreads] = found[1];
        if (thread_ < 2) scales.of_halves[thread_] = found[2];
        arrive();
      }
    }
    shared_.stage_free[at_.slot].wait(at_.phase ^ 1U);
    arrive();
  }

 private:
  static constexpr int kThreads = 32 * kStoreWarps;
  static_assert(kTileM == 2 * kThreads && kTileN == 2 * kFp8Block && 2 * kTileK == kFp8Block);

  __device__ void arrive() const {
    __syncwarp();
    if (lane() == 0) shared_.stage_full[at_.slot].arrive();
  }

  __device__ const float* of_row(const Tile& tile, int row, int steps) const {
    if (row >= tile.height) return nullptr;
    const Gather& gather = problem_.gather;
    uint32_t source = tile.first_row + tile.m * kTileM + row;
    if (gather.order != nullptr) source = __ldg(gather.order + source) / gather.top_k;
    return problem_.fp8.rows.scales + int64_t{source} * steps;
  }

  // Forward through SwiGLU, the halves are gate inputs and their values.
  __device__ const float* of_half(const Tile& tile, int steps) const {
    const bool gated = problem_.swiglu.pass == SwiGluEpilogue::Pass::kForward;
    const int blocks = problem_.n / static_cast<int>(kFp8Block) * (gated ? 2 : 1);
    const int block = gated ? tile.n + thread_ * blocks / 2 : 2 * tile.n + thread_;
    if (thread_ >= 2 || block >= blocks) return nullptr;
    return problem_.fp8.weights.scales + (int64_t{tile.group} * blocks + block) * steps;
  }

  const Problem& problem_;
  Shared<Form::kFp8>& shared_;
  int thread_;
  Cursor at_;
};

}  // namespace moiety::cuda::hopper
