#pragma once

#include <type_traits>

#include "runtime/kernels/team.h"

namespace moiety::kernels {

// The logits among which CrossEntropy first looks for the largest.
inline constexpr int64_t kColumnsForShift = 2048;
inline constexpr float kLargestSum = 1e18F;  // far from both ends of fp32, as is its inverse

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
    // In fp32 the row can keep its exponentials, which saves computing them twice.
    constexpr bool kKeeps = std::is_same_v<decltype(values), float*>;
    float top = 0;
    float total = 0;
    const auto sum_below_top_of = [&](int64_t columns) {
      top = team.max(columns, [&](auto at) { return at.load(values); });
      team.sync();
      total = team.sum(width, [&](auto at) {
        const auto term = exp(at.load(values) - top);
        if (kKeeps && with_gradient) at.store(values, term);
        return term;
      });
    };
    // Any logit serves as the shift unless the sum overflows, and a guess saves a pass over memory.
    const bool guesses = !kKeeps && width > kColumnsForShift;
    sum_below_top_of(guesses ? kColumnsForShift : width);
    if (guesses && !(total < kLargestSum)) sum_below_top_of(width);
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
