#pragma once

#include <type_traits>

#include "runtime/base/random.h"
#include "runtime/kernels/team.h"

namespace moiety::kernels {

// out = in · factor. With `other`, also products[r] = ⟨in[r], other[r]⟩.
struct ScaleRows {
  Matrix in, out;
  const float* factor;
  int64_t width;
  Matrix other = {};
  float* products = nullptr;
  float constant = 1;  // the factor, if that is null

  MOIETY_SHARED void operator()(const auto& team, int64_t row) const {
    const auto* x = team.row(in, row);
    const float scale = factor == nullptr ? constant : *factor;
    if (other.present()) team.set(products + row, dot(team, width, x, team.row(other, row)));
    team.each(width, [&](auto at) { at.store(team.row(out, row), at.load(x) * scale); });
  }
};

// out = in · scales, which are fp32 and one for each column. With `other`, also products = in ·
// other.
struct ScaleColumns {
  Matrix in, out;
  const float* scales;
  int64_t width;
  Matrix other, products;  // the second is fp32

  MOIETY_SHARED void operator()(const auto& team, int64_t row) const {
    team.each(width, [&](auto at) {
      const auto values = at.load(team.row(in, row));
      if (products.present())
        at.store(products.fp32_row(row), values * at.load(team.row(other, row)));
      at.store(team.row(out, row), values * at.load(scales));
    });
  }
};

// Whether an element is kept depends on its row's key, the site and its column alone. The same
// launch on a gradient is the backward pass.
struct Dropout {
  static constexpr int64_t kPerDraw = 4;  // elements that share 64 random bits

  Matrix in, out;
  const int32_t* keys;  // two words for each row
  uint64_t site;
  int64_t width;
  uint32_t dropped;  // of 65536
  float scale;

  MOIETY_SHARED void operator()(const auto& team, int64_t row) const {
    const auto word = [&](int64_t index) {
      return uint64_t{static_cast<uint32_t>(keys[2 * row + index])};
    };
    const uint64_t key = random_bits(word(0) << 32U | word(1), site);
    const auto* x = team.row(in, row);
    auto* y = team.row(out, row);
    using Stored = std::remove_pointer_t<decltype(y)>;
    team.each_index(divide_up(width, kPerDraw), [&](int64_t draw) {
      uint64_t bits = random_bits(key, draw);
      for (int64_t i = draw * kPerDraw; i < smaller(width, (draw + 1) * kPerDraw); ++i) {
        y[i] = from_float<Stored>(to_float(x[i]) * ((bits & 0xffffU) < dropped ? 0.0F : scale));
        bits >>= 16U;
      }
    });
  }
};

// For fp32 rows: each one's weighted mean squared error, and its gradient times `scale`.
struct SquaredError {
  Matrix guesses, targets, gradient;
  const float* weights;
  float* losses;
  int64_t width;
  float scale;

  MOIETY_SHARED void operator()(const auto& team, int64_t row) const {
    const float share = weights[row] / static_cast<float>(width);
    team.set(losses + row, share * team.sum(width, [&](auto at) {
      const auto error = at.load(guesses.fp32_row(row)) - at.load(targets.fp32_row(row));
      at.store(gradient.fp32_row(row), error * (2 * share * scale));
      return error * error;
    }));
  }
};

// One team, for a vector of fp32.
struct AddOne {
  const float* in;
  float* out;
  int64_t size;

  MOIETY_SHARED void operator()(const auto& team, int64_t /*row*/) const {
    team.each(size, [&](auto at) { at.store(out, at.load(in) + 1.0F); });
  }
};

// Multiplies each of a token's k gates by the scale of the expert that it chose. In backward, `in`
// is the gradient, and `dscale_parts` gets the token's share of the scales' gradient.
struct ScaleGates {
  const float* in;
  const int32_t* choices;
  const float* scales;
  float* out;
  int64_t k;
  const float* gates = nullptr;
  Matrix dscale_parts = {};  // fp32 [tokens, experts], which starts as zeros

  MOIETY_SHARED void operator()(const auto& team, int64_t token) const {
    team.each_index(k, [&](int64_t j) {
      const int64_t at = token * k + j;
      out[at] = in[at] * scales[choices[at]];
      if (dscale_parts.present()) dscale_parts.fp32_row(token)[choices[at]] = in[at] * gates[at];
    });
  }
};

}  // namespace moiety::kernels
