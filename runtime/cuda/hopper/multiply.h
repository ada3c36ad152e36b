// The two warpgroups that multiply, each 64 rows of the tile.
#pragma once

#include <cute/arch/copy_sm90.hpp>
#include <cute/arch/mma_sm90.hpp>
#include <utility>

#include "runtime/cuda/hopper/pipeline.h"
#include "runtime/cuda/lane_team.h"

namespace moiety::cuda::hopper {

// Thread (g, q) = (lane / 4, lane % 4) holds, at 4j + 2h + c, its warp's row 8h + g of column
// 8j + 2q + c.
template <Form kForm>
class Multiplier {
 public:
  __device__ explicit Multiplier(Shared<kForm>& shared) : shared_(shared), warp_(warp()) {}

  __device__ void run(bool thin) {
    while (true) {
      shared_.stage_full[stage_.slot].wait(stage_.phase);
      const int steps = uniform(shared_.work[stage_.slot].steps);
      if (steps == 0) break;
      if (uniform(shared_.work[stage_.slot].height) <= warp_ / 4 * kBox) {
        keep_step(steps);
      } else if (thin) {
        multiply<kBox>(steps);
      } else {
        multiply<kTileN>(steps);
      }
      pass_on_all_held();
#pragma unroll
      for (int piece = 0; piece < T::kPieces - T::kHeldPieces; ++piece) {
        Piece words;
        take(piece, words);
        pass_on(words);
      }
#pragma unroll
      for (int held = 0; held < T::kHeldPieces; ++held) hold(held);
      next_held_ = 0;
    }
    pass_on_all_held();
  }

 private:
  using T = Traits<kForm>;
  using Major = cute::SM90::GMMA::Major;
  using Piece = uint32_t[kPieceWords];
  static constexpr Major kMajorOfA = T::kSumsRows ? Major::MN : Major::K;
  static constexpr Major kMajorOfB = kForm == Form::kForward ? Major::K : Major::MN;
  static constexpr int kSums = kBox * kTileN / kWarpgroup;

  // Describes the 16 values of k from 16 · `slice`, in boxes that follow each other.
  static __device__ uint64_t describe(const void* boxes, Major major, int slice) {
    constexpr uint64_t kLayout = uint64_t{1} << 62U |                      // swizzled in 128 bytes
                                 uint64_t{8 * kBoxRowBytes / 16} << 32U |  // to the next 8 rows
                                 uint64_t{kBoxBytes / 16} << 16U;          // to the next box
    const uint32_t start = cute::cast_smem_ptr_to_uint(boxes) % (1U << 18U) / 16;
    return kLayout |
           (start + slice * (major == Major::K ? 16 * sizeof(BFloat16) / 16 : kBoxRowBytes));
  }

  template <size_t... kIndex>
  __device__ void start_slice(int slice, bool adds, std::index_sequence<kIndex...> /*sums*/) {
    const auto& stage = shared_.stages[stage_.slot];
    using Mma =
        std::conditional_t<sizeof...(kIndex) == kSums,
                           cute::SM90::GMMA::MMA_64x256x16_F32BF16BF16_SS<kMajorOfA, kMajorOfB>,
                           cute::SM90::GMMA::MMA_64x64x16_F32BF16BF16_SS<kMajorOfA, kMajorOfB>>;
    Mma::fma(describe(stage.a[warp_ / 4], kMajorOfA, slice), describe(stage.b, kMajorOfB, slice),
             sums_[kIndex]..., static_cast<cute::SM90::GMMA::ScaleOut>(adds));
  }

  __device__ void pin_sums() {
#pragma unroll
    for (float& sum : sums_) cute::warpgroup_fence_operand(sum);
  }

  template <int kColumns>
  __device__ void multiply(int steps) {
    int previous = 0;
    pin_sums();
#pragma unroll 1
    for (int step = 0; step < steps; ++step, stage_.advance()) {
      shared_.stage_full[stage_.slot].wait(stage_.phase);
      cute::warpgroup_arrive();
#pragma unroll
      for (int slice = 0; slice < kTileK / 16; ++slice)
        start_slice(slice, step > 0 || slice > 0, std::make_index_sequence<kColumns / 2>());
      cute::warpgroup_commit_batch();
      cute::warpgroup_wait<1>();
      if (step > 0) release(previous);
      previous = stage_.slot;
      pass_on_held_if_free();
    }
    cute::warpgroup_wait<0>();
    release(previous);
    pin_sums();
  }

  // For a warpgroup whose rows are all past the group's end.
  __device__ void keep_step(int steps) {
#pragma unroll 1
    for (int step = 0; step < steps; ++step, stage_.advance()) {
      shared_.stage_full[stage_.slot].wait(stage_.phase);
      __syncwarp();
      release(stage_.slot);
      pass_on_held_if_free();
    }
  }

  // Both blocks of the cluster write to the stage, so both must hear.
  __device__ void release(int slot) const {
    shared_.stage_free[slot].arrive(lane(), lane() < kClusterSize);
  }

  __device__ void take(int piece, Piece& words) const {
#pragma unroll
    for (int word = 0; word < kPieceWords; ++word) {
      if constexpr (kForm == Form::kTransposedGradient) {
        words[word] = __float_as_uint(sums_[piece * kPieceWords + word]);
      } else if constexpr (kForm == Form::kWeightGradient) {
        words[word] =
            __float_as_uint(sums_[piece % 2 * 64 + word / 2 * 4 + piece / 2 * 2 + word % 2]);
      } else {
        words[word] = narrow_pair(sums_[4 * word + 2 * piece], sums_[4 * word + 2 * piece + 1]);
      }
    }
  }

  __device__ void hold(int held) {
    take(T::kPieces - T::kHeldPieces + held, held_[held]);
    // Given plain copies, ptxas would move the sums instead, and spill.
    if constexpr (T::kSumsRows) {
#pragma unroll
      for (uint32_t& word : held_[held])
        word = __float_as_uint(__fadd_rn(__uint_as_float(word), 0));
    }
  }

  // store.h says which values each segment then has.
  __device__ void write(const Piece& words, std::byte* buffer) const {
    const int g = lane() / 4;
    const int q = lane() % 4;
    if constexpr (kForm == Form::kTransposedGradient) {
      std::byte* to = buffer + 2 * q * T::kPitch + (16 * warp_ + g) * sizeof(float);
#pragma unroll
      for (int word = 0; word < kPieceWords; ++word) {
        reinterpret_cast<uint32_t*>(to + (word / 4 * 8 + word % 2) * T::kPitch)[word % 4 / 2 * 8] =
            words[word];
      }
    } else if constexpr (kForm == Form::kWeightGradient) {
      auto* to = reinterpret_cast<uint2*>(buffer + (8 * warp_ + g) * T::kPitch) + q;
#pragma unroll
      for (int word = 0; word < kPieceWords; word += 2)
        to[2 * word] = {words[word], words[word + 1]};
    } else {
      auto* to = reinterpret_cast<cute::uint128_t*>(buffer + (8 * warp_ + lane() % 8) * T::kPitch);
#pragma unroll
      for (int word = 0; word < kPieceWords; word += 4) {
        cute::SM90_U32x4_STSM_N::copy(words[word], words[word + 1], words[word + 2],
                                      words[word + 3], to[word + lane() / 8]);
      }
    }
  }

  __device__ void pass_on(const Piece& words) {
    shared_.piece_free.wait(piece_phase_ ^ 1U);
    write(words, shared_.piece);
    __syncwarp();
    if (lane() == 0) shared_.piece_full.arrive();
    piece_phase_ ^= 1U;
  }

  __device__ void pass_on_held_if_free() {
#pragma unroll
    for (int piece = 0; piece < T::kHeldPieces; ++piece) {
      if (next_held_ != piece) continue;
      if (__all_sync(~0U, shared_.piece_free.test_wait(piece_phase_ ^ 1U))) {
        pass_on(held_[piece]);
        ++next_held_;
      }
    }
  }

  __device__ void pass_on_all_held() {
#pragma unroll
    for (int piece = 0; piece < T::kHeldPieces; ++piece) {
      if (next_held_ <= piece) pass_on(held_[piece]);
    }
  }

  Shared<kForm>& shared_;
  int warp_;
  Cursor stage_;
  uint32_t piece_phase_ = 0;
  int next_held_ = T::kHeldPieces;
  Piece held_[T::kHeldPieces]{};
  float sums_[kSums]{};
};

}  // namespace moiety::cuda::hopper
