#pragma once

#include "runtime/base/quantization.h"
#include "runtime/kernels/eight_values.h"

namespace moiety::kernels {

struct PackedRows {
  uint32_t* words = nullptr;
  const float* levels = nullptr;  // 2^bits of them, rising
  BlockLayout layout = {};

  MOIETY_SHARED uint32_t* scales(int64_t row) const { return words + row * layout.words(); }
  MOIETY_SHARED uint32_t* codes(int64_t row) const { return scales(row) + layout.blocks(); }
};

// Gives each element of fp32 rows the nearest level.
struct Quantize {
  Matrix in;
  PackedRows out;
  const float* given_scales;  // [rows, blocks]. If null, a block's largest value sets its scale
  bool powers_of_two;         // MXFP4's scales, which leave values that came from it as they are

  MOIETY_SHARED float scale_for(const float* values, Range columns) const {
    float largest = 0;
    for (int64_t i = columns.begin; i < columns.end; ++i)
      largest = fmaxf(largest, fabsf(values[i]));
    if (!powers_of_two) return largest / out.levels[(1 << out.layout.bits) - 1];
    uint32_t bits = 0;
    memcpy(&bits, &largest, sizeof bits);
    bits &= 0x7f800000U;
    memcpy(&largest, &bits, sizeof bits);
    return largest / 4;
  }

  MOIETY_SHARED uint32_t nearest_level(float value) const {
    uint32_t code = 0;
    for (uint32_t step = 1U << (out.layout.bits - 1); step > 0; step /= 2)
      code += 2 * value > out.levels[code + step - 1] + out.levels[code + step] ? step : 0;
    return code;
  }

  MOIETY_SHARED void operator()(const auto& team, int64_t row) const {
    const BlockLayout layout = out.layout;
    const float* values = in.fp32_row(row);
    const int64_t in_word = 32 / layout.bits;
    team.each_index(layout.blocks(), [&](int64_t block) {
      const Range columns{block * layout.block, smaller((block + 1) * layout.block, layout.width)};
      const float scale = given_scales != nullptr ? given_scales[row * layout.blocks() + block]
                                                  : scale_for(values, columns);
      uint32_t word = 0;
      memcpy(&word, &scale, sizeof word);
      out.scales(row)[block] = word;
      for (int64_t first = columns.begin; first < columns.end; first += in_word) {
        word = 0;
        for (int64_t i = smaller(first + in_word, columns.end) - 1; i >= first; --i)
          word = word << layout.bits | nearest_level(scale == 0 ? 0 : values[i] / scale);
        out.codes(row)[first / in_word] = word;
      }
    });
  }
};

// The values that quantized rows stand for, in the storage type.
struct Dequantize {
  PackedRows in;
  Matrix out;
  // If given, the rows are those of experts, and one that has no tokens is left out.
  const int32_t* starts = nullptr;
  int64_t rows_of_expert = 1;

  static constexpr int64_t kRun = 8;  // values that are stored together, 16 bytes at a time

  template <uint32_t kBits, class Stored>
  MOIETY_SHARED void expand(const auto& team, int64_t row, Stored* values) const {
    constexpr int64_t kInWord = 32 / kBits;
    const uint32_t* scales = in.scales(row);
    const uint32_t* codes = in.codes(row);
    const float* levels = in.levels;
    const int64_t width = in.layout.width;
    const int log_of_block = in.layout.block == 32 ? 5 : 6;
    const bool is_aligned = reinterpret_cast<uintptr_t>(values) % alignof(EightValues<Stored>) == 0;
    team.each_index(divide_up(width, kRun), [&](int64_t index) {
      const int64_t first = index * kRun;
      const uint32_t* own = codes + index * (kRun / kInWord);
      const uint32_t words[2] = {own[0], kInWord < kRun && first + kInWord < width ? own[1] : 0};
      const uint32_t bits = scales[first >> log_of_block];
      float scale = 0;
      memcpy(&scale, &bits, sizeof scale);
      EightValues<Stored> run;
      for (int64_t i = 0; i < kRun; ++i) {
        const uint32_t code = (words[i / kInWord] >> i % kInWord * kBits) % (1U << kBits);
        run.values[i] = from_float<Stored>(levels[code] * scale);
      }
      if (is_aligned && first + kRun <= width) {
        run.store(values + first);
        return;
      }
      for (int64_t i = 0; i < kRun; ++i) {
        if (first + i < width) values[first + i] = run.values[i];
      }
    });
  }

  MOIETY_SHARED void operator()(const auto& team, int64_t row) const {
    if (starts != nullptr) {
      const int32_t* own = starts + row / rows_of_expert;
      if (own[0] == own[1]) return;
    }
    if (in.layout.bits == 4) {
      expand<4>(team, row, team.row(out, row));
    } else {
      expand<8>(team, row, team.row(out, row));
    }
  }
};

}  // namespace moiety::kernels
