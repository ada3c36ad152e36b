// What the warps of Hopper's grouped GEMM share. Some load operands into a ring of stages, two
// warpgroups multiply, and the rest store their result, which they get a piece at a time.
#pragma once

#include <cuda.h>
#include <cutlass/arch/barrier.h>

#include "runtime/base/grouped_gemm.h"
#include "runtime/cuda/hopper/tiles.h"

namespace moiety::cuda::hopper {

inline constexpr int kStages = 4;
inline constexpr int kWarpgroup = 128;
inline constexpr int kMmaWarps = 8;
// These are one warpgroup. With a fourth, wgmma would have too few registers at launch.
inline constexpr int kLoadWarps = 2;
inline constexpr int kStoreWarps = 4 - kLoadWarps;

// Operands arrive as boxes of 64 × 64 values, whose rows are swizzled in units of 16 bytes.
inline constexpr int kBox = 64;
inline constexpr int kBoxRowBytes = kBox * sizeof(BFloat16);
inline constexpr int kBoxBytes = kBox * kBoxRowBytes;
inline constexpr int kBoxesOfA = kTileM / kBox;
inline constexpr int kBoxesOfB = kTileN / kBox;

// TMA clips a box only at an axis's end. So, as with Triton's ragged descriptors, a matrix's row
// y - z + w is addressed by three axes: y ends at this number, w moves that end, and z is this
// number.
inline constexpr int kRaggedRows = 1 << 30;

// A piece of a tile's result is 64 segments of 512 bytes: 32 registers of each multiplying thread.
inline constexpr int kSegments = 64;
inline constexpr int kSegmentBytes = 512;
inline constexpr int kPieceWords = 32;

enum class Form : uint8_t {
  kForward,             // rows · weightsᵀ
  kInputGradient,       // rows · weights
  kWeightGradient,      // added to the weights' gradient
  kTransposedGradient,  // the same with the operands swapped, since only A can be gathered
};

template <Form kForm>
struct Traits {
  static constexpr bool kSumsRows = kForm >= Form::kWeightGradient;
  static constexpr int kPieces = kSumsRows ? 4 : 2;
  // These wait in registers, and leave while the next tile is multiplied.
  static constexpr int kHeldPieces = kPieces / 2;
  // The padding keeps a warp's writes in different banks.
  static constexpr int kPitch = kSegmentBytes + (kForm == Form::kWeightGradient ? 32 : 16);
};

// Rows that are read through an order. See Operand.
struct Gather {
  const uint4* values;
  uint32_t stride;
  const int32_t* order;  // null if A comes through its tensor map
  uint32_t top_k;
};

struct Problem {
  CUtensorMap a, b;
  Gather gather;
  Groups groups;
  int n, k;  // k is 0 if the rows are summed. With SwiGLU forward, n is the activation's width
  Matrix c;
  bool accumulate;
  bool thin;  // if n fits in one box, as an adapter's rank does, the others are left out
  SwiGluEpilogue swiglu;
};

// A place in the ring of stages.
struct Cursor {
  int slot = 0;
  uint32_t phase = 0;

  __device__ void advance() {
    if (++slot < kStages) return;
    slot = 0;
    phase ^= 1U;
  }
};

// What the multiplying warps know of a tile. It comes with the first stage.
struct Work {
  int steps;  // 0 after the last tile
  int height;
};

template <Form kForm>
struct Shared : Traits<kForm> {
  using T = Traits<kForm>;
  struct Stage {
    std::byte a[kBoxesOfA][kBoxBytes];
    std::byte b[kBoxesOfB][kBoxBytes];
  };

  Stage stages[kStages];
  std::byte piece[kSegments * T::kPitch];
  cutlass::arch::ClusterTransactionBarrier stage_full[kStages];
  cutlass::arch::ClusterBarrier stage_free[kStages];
  cutlass::arch::ClusterBarrier piece_full;
  cutlass::arch::ClusterBarrier piece_free;
  Work work[kStages];
};

__device__ inline int lane() { return static_cast<int>(threadIdx.x % 32); }

// The shuffle tells the compiler that the lanes agree.
__device__ inline int uniform(int value) { return __shfl_sync(~0U, value, 0); }
__device__ inline int warp() { return uniform(static_cast<int>(threadIdx.x / 32)); }

__device__ inline TileWalk own_tiles() {
  return {static_cast<int>(blockIdx.x), static_cast<int>(gridDim.x)};
}

}  // namespace moiety::cuda::hopper
