#pragma once

#include "runtime/kernels/team.h"

namespace moiety::kernels {

// Writes each row's loss and, if asked, replaces its logits with their gradient times `scale`.
struct CrossEntropy {
  Matrix logits;
  const int32_t* targets;
  float* losses;
  int64_t width;
  float scale;
  bool with_gradient;

  MOIETY_SHARED void operator()(const auto& team, int64_t row) const {
    auto* values = team.row(logits, row);
    const int32_t target = targets[row];
    const float log_sum = log_sum_exp(team, width, values);
    team.set(losses + row, target == kNone ? 0.0F : log_sum - widen(values[target]));
    if (!with_gradient) return;
    team.sync();
    const float factor = target == kNone ? 0.0F : scale;
    team.each(width, [&](auto at) {
      const auto wanted = where_equal(at.columns(), static_cast<float>(target), 1.0F, 0.0F);
      at.store(values, (exp(at.load(values) - log_sum) - wanted) * factor);
    });
  }
};

}  // namespace moiety::kernels
