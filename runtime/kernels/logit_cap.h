#pragma once

#include "runtime/kernels/team.h"

namespace moiety::kernels {

// logits = cap · tanh(logits / cap). In backward they hold their gradient, which it multiplies by
// the slopes that forward left.
struct CapLogits {
  Matrix logits;
  Matrix slopes;  // may be absent going forward
  int64_t width;
  float cap;
  bool backward = false;

  MOIETY_SHARED void operator()(const auto& team, int64_t row) const {
    auto* own = team.row(logits, row);
    team.each(width, [&](auto at) {
      if (backward) return at.store(own, at.load(own) * at.load(team.row(slopes, row)));
      const auto x = at.load(own) * (1 / cap);
      // Near 0, the sigmoid would leave few bits.
      const auto square = x * x;
      const auto tanh = where_less(
          square, 0.04F,
          x * (1.0F + square * (square * (2.0F / 15 - square * (17.0F / 315)) - 1.0F / 3)),
          2.0F * sigmoid(x * 2.0F) - 1.0F);
      at.store(own, tanh * cap);
      if (slopes.present()) at.store(team.row(slopes, row), 1.0F - tanh * tanh);
    });
  }
};

}  // namespace moiety::kernels
