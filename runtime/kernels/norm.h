#pragma once

#include "runtime/kernels/team.h"

namespace moiety::kernels {

// The rows whose share of a norm weight's gradient one team sums.
inline constexpr int64_t kNormRowsPerTeam = 16;

template <class Team, class T>
MOIETY_SHARED float inverse_rms(const Team& team, int64_t width, const T* x, float epsilon) {
  return 1.0F / sqrtf(dot(team, width, x, x) / static_cast<float>(width) + epsilon);
}

// The gradient of y = x · inverse_rms(x) · weight. `dx` may be `dy`; `carried` may be null.
template <class Team, class T>
MOIETY_SHARED void rms_norm_gradient(const Team& team, int64_t width, const T* x, const T* dy,
                                     const T* carried, const float* weight, float epsilon, T* dx,
                                     float* dweight) {
  // This sum comes first, so that a GPU waits for x and dy together.
  const float along_x =
      team.sum(width, [&](auto at) { return at.load(dy) * at.load(weight) * at.load(x); });
  const float scale = inverse_rms(team, width, x, epsilon);
  const float pull = along_x * scale * scale / static_cast<float>(width);
  team.each(width, [&](auto at) {
    const auto scaled = at.load(dy) * scale;
    const auto input = at.load(x);
    const auto gradient = scaled * at.load(weight) - input * (pull * scale);
    const auto total = carried == nullptr ? gradient : gradient + at.load(carried);
    at.store(dweight, at.load(dweight) + scaled * input);
    at.store(dx, total);
  });
}

// With a `branch`, first sum = in + branch, and that is normalised.
struct RmsNorm {
  Matrix in, branch, sum, out;
  const float* weight;
  int64_t width;
  float epsilon;

  MOIETY_SHARED const auto* input(const auto& team, int64_t row) const {
    const auto* x = team.row(in, row);
    if (branch.present()) {
      auto* total = team.row(sum, row);
      team.each(width,
                [&](auto at) { at.store(total, at.load(x) + at.load(team.row(branch, row))); });
      x = total;
    }
    return x;
  }

  MOIETY_SHARED void operator()(const auto& team, int64_t row) const {
    const auto* x = input(team, row);
    const float scale = inverse_rms(team, width, x, epsilon);
    team.each(width,
              [&](auto at) { at.store(team.row(out, row), at.load(x) * scale * at.load(weight)); });
  }
};

// `carried` is the gradient that reached the input by the residual path, if any.
struct RmsNormBackward {
  Matrix in, dout, carried, din, dweight_parts;
  const float* weight;
  int64_t rows, width;
  float epsilon;

  MOIETY_SHARED void operator()(const auto& team, int64_t part) const {
    float* dweight = dweight_parts.fp32_row(part);
    team.each(width, [&](auto at) { at.store(dweight, at.fill(0)); });
    const int64_t end = smaller(rows, (part + 1) * kNormRowsPerTeam);
    for (int64_t row = part * kNormRowsPerTeam; row < end; ++row) {
      rms_norm_gradient(team, width, team.row(in, row), team.row(dout, row),
                        carried.present() ? team.row(carried, row) : nullptr, weight, epsilon,
                        team.row(din, row), dweight);
    }
  }
};

}  // namespace moiety::kernels
