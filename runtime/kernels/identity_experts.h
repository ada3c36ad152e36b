// Experts that return their input. They are numbered after the `experts` real ones.
#pragma once

#include "runtime/kernels/team.h"

namespace moiety::kernels {

// One team for each token.
struct KeepRealChoices {
  const int32_t* choices;
  int32_t* kept;
  int32_t experts, k;

  MOIETY_SHARED void operator()(const auto& team, int64_t token) const {
    team.each_index(k, [&](int64_t j) {
      const int32_t choice = choices[token * k + j];
      kept[token * k + j] = choice < experts ? choice : kNone;
    });
  }
};

// out = other + in · the sum of the gates of a token's identity experts. In backward, `in` is the
// gradient and `other` the layer's input, which gives `dgates` and is not added.
struct AddIdentity {
  Matrix in, other, out;
  const int32_t* choices;
  const float* gates;
  int32_t experts, k;
  int64_t width;
  float* dgates = nullptr;

  MOIETY_SHARED void operator()(const auto& team, int64_t token) const {
    const int64_t first = token * k;
    float gate = 0;
    for (int64_t j = first; j < first + k; ++j) gate += choices[j] < experts ? 0 : gates[j];
    const auto* x = team.row(in, token);
    const auto* y = team.row(other, token);
    team.each(width, [&](auto at) {
      const auto passed = at.load(x) * gate;
      at.store(team.row(out, token), dgates == nullptr ? passed + at.load(y) : passed);
    });
    if (dgates == nullptr) return;
    const float product = dot(team, width, x, y);
    team.each_index(
        k, [&](int64_t j) { dgates[first + j] = choices[first + j] < experts ? 0 : product; });
  }
};

}  // namespace moiety::kernels
