// Rounding to FP8. See base/fp8.h.
#pragma once

#include "runtime/base/fp8.h"
#include "runtime/kernels/eight_values.h"
#include "runtime/kernels/expert_block.h"

namespace moiety::kernels {

template <class Stored>
MOIETY_SHARED float largest_of(const Stored* eight, float so_far) {
  const auto loaded = EightValues<Stored>::at(eight);
  for (const Stored value : loaded.values) so_far = fmaxf(so_far, fabsf(to_float(value)));
  return so_far;
}

template <class Stored>
MOIETY_SHARED EightCodes codes_of(const Stored* eight, float scale) {
  const auto loaded = EightValues<Stored>::at(eight);
  float wide[8];
  for (int i = 0; i < 8; ++i) wide[i] = to_float(loaded.values[i]);
  return EightCodes::of(wide, scale);
}

// The scale of a team's block, where each of its first `lanes` has found `largest` in its part.
MOIETY_SHARED float shared_fp8_scale(const auto& team, int64_t lanes, float largest) {
  return fp8_scale(team.max(8 * lanes, [&](auto at) { return at.fill(largest); }));
}

// A team takes one run.
struct RowsToFp8 {
  Matrix runs;
  Fp8Rows out;
  ExpertBlock block = {};
  int32_t runs_in_row = 1;

  static constexpr int64_t kLanes = 4;  // with four loads each, and so fewer shuffles
  static constexpr int kLoads = kFp8Block / 8 / kLanes;

  MOIETY_SHARED void operator()(const auto& team, int64_t run) const {
    if (block.skips(static_cast<int32_t>(run) / runs_in_row)) return;
    const auto* in = team.row(runs, run);
    const auto each_load = [&](const auto& body) {
      team.each_index(kLanes, [&](int64_t lane) {
        for (int i = 0; i < kLoads; ++i) body(8 * (lane + i * kLanes));
      });
    };
    float largest = 0;
    each_load([&](int64_t at) { largest = largest_of(in + at, largest); });
    const float scale = shared_fp8_scale(team, kLanes, largest);
    each_load(
        [&](int64_t at) { codes_of(in + at, scale).store(out.codes + run * kFp8Block + at); });
    team.set(out.scales + run, scale);
  }
};

// A team takes one block of a stack of matrices. Either result may be absent.
struct WeightsToFp8 {
  Matrix in;
  int32_t blocks_down, blocks_across;  // in each matrix
  Fp8Rows out, transposed;

  static constexpr int64_t kLanes = kFp8Block * kFp8Block / 64;

  // A lane has 8 × 8 values. A warp's are 8 down and 4 across, so that its accesses fill sectors in
  // both directions.
  static MOIETY_SHARED void each_patch(const auto& team, const auto& body) {
    team.each_index(kLanes, [&](int64_t lane) {
      body((lane / 128 * 8 + lane / 4 % 8) * 8, (lane / 32 % 4 * 4 + lane % 4) * 8);
    });
  }

  MOIETY_SHARED void operator()(const auto& team, int64_t index) const {
    const auto block = static_cast<int32_t>(index);
    const auto* all = team.row(in, 0);
    const int64_t width = blocks_across * kFp8Block;
    const int64_t height = blocks_down * kFp8Block;
    const int32_t strip = block / blocks_across;
    const int32_t across = block % blocks_across;
    const int32_t down = strip % blocks_down;
    const int64_t strip_of_transpose = strip / blocks_down * blocks_across + across;
    const int64_t corner = (strip * width + across) * kFp8Block;
    const auto values = [&](int64_t row, int64_t column) {
      return all + corner + row * width + column;
    };
    float largest = 0;
    each_patch(team, [&](int64_t row, int64_t column) {
      for (int i = 0; i < 8; ++i) largest = largest_of(values(row + i, column), largest);
    });
    const float scale = shared_fp8_scale(team, kLanes, largest);
    each_patch(team, [&](int64_t row, int64_t column) {
      EightCodes codes[8];
      for (int i = 0; i < 8; ++i) codes[i] = codes_of(values(row + i, column), scale);
      for (int i = 0; i < 8 && out.present(); ++i)
        codes[i].store(out.codes + corner + (row + i) * width + column);
      uint8_t* to = transposed.codes + (strip_of_transpose * height + down) * kFp8Block;
      for (int j = 0; j < 8 && transposed.present(); ++j) {
        EightCodes turned{};
        for (int i = 0; i < 8; ++i) turned.words[i / 4] |= codes[i][j] << i % 4 * 8;
        turned.store(to + (column + j) * height + row);
      }
    });
    if (out.present()) team.set(out.scales + block, scale);
    if (transposed.present())
      team.set(transposed.scales + strip_of_transpose * blocks_down + down, scale);
  }
};

}  // namespace moiety::kernels
