#pragma once

#include "model/declarer.h"
#include "runtime/ops/elementwise.h"
#include "runtime/ops/linear.h"

namespace moiety {

// A SwiGLU network that every token passes through: a dense layer, or the shared experts.
class FeedForward {
 public:
  FeedForward(int64_t width, int64_t inner_width, const Declarer& declare)
      : up_(declare.matrix("up", 2 * inner_width, width)),
        down_(declare.matrix("down", width, inner_width)) {}

  Var forward(Tape& tape, const Var& x) const {
    return ops::linear(tape, ops::swiglu(tape, ops::linear(tape, x, up_)), down_);
  }

 private:
  const Parameter& up_;
  const Parameter& down_;
};

}  // namespace moiety
