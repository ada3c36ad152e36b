#pragma once

#include <type_traits>

#include "runtime/kernels/team.h"

namespace moiety::kernels {

// Writes each row's loss and, if asked, replaces its logits with their gradient times `scale`.
// The share `smoothing` of the wanted distribution is spread over all columns.
struct CrossEntropy {
  Matrix logits;
  const int32_t* targets;
  const float* weights;  // may be null
  float* losses;
  int64_t width;
  float scale, smoothing;
  bool with_gradient;

  MOIETY_SHARED void operator()(const auto& team, int64_t row) const {
    auto* values = team.row(logits, row);
    const int32_t target = targets[row];
    const float weight = weights == nullptr ? 1.0F : weights[row];
    const float on_all = smoothing / static_cast<float>(width);
    float expected = target == kNone ? 0.0F : to_float(values[target]);
    if (smoothing != 0) {
      expected = (1 - smoothing) * expected +
                 on_all * team.sum(width, [&](auto at) { return at.load(values); });
    }
    const float top = team.max(width, [&](auto at) { return at.load(values); });
    team.sync();
    // In fp32 the row can keep its exponentials, which saves computing them twice.
    constexpr bool kKeeps = std::is_same_v<decltype(values), float*>;
    const float total = team.sum(width, [&](auto at) {
      const auto term = exp(at.load(values) - top);
      if (kKeeps && with_gradient) at.store(values, term);
      return term;
    });
    team.set(losses + row, target == kNone ? 0.0F : weight * (top + logf(total) - expected));
    if (!with_gradient) return;
    const float factor = target == kNone ? 0.0F : scale * weight;
    const float on_target = 1 - smoothing + on_all;
    const float share = 1.0F / total;
    team.each(width, [&](auto at) {
      const auto wanted = where_equal(at.columns(), static_cast<float>(target), on_target, on_all);
      const auto term = kKeeps ? at.load(values) : exp(at.load(values) - top);
      at.store(values, (term * share - wanted) * factor);
    });
  }
};

}  // namespace moiety::kernels
