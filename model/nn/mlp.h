#pragma once

#include "model/batch.h"
#include "model/config/architecture.h"
#include "model/nn/activation.h"
#include "model/nn/pass.h"
#include "runtime/ops/elementwise.h"
#include "runtime/ops/linear.h"

namespace moiety {

// A gated network that every token passes through: a dense layer, or the shared experts.
class FeedForward {
 public:
  FeedForward(const config::Model& model, int64_t inner_width, const Declarer& declare)
      : up_(declare.matrix("up", 2 * inner_width, model.width())),
        is_swiglu_(model.activation() == config::SILU),
        curve_(declare_curve(model.activation(), kModalities, declare)),
        down_(declare.matrix("down", model.width(), inner_width)) {}

  Var forward(const Pass& pass, const Var& x) const {
    Tape& tape = pass.tape;
    const Var inner = ops::linear(tape, x, up_);
    return ops::linear(tape,
                       is_swiglu_ ? ops::swiglu(tape, inner)
                                  : ops::activate(tape, inner, curve_, true, pass.modalities),
                       down_);
  }

 private:
  const Parameter& up_;
  bool is_swiglu_;
  ops::Activation curve_;
  const Parameter& down_;
};

}  // namespace moiety
