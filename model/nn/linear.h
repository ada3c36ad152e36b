#pragma once

#include "model/nn/scope.h"
#include "runtime/ops/linear.h"

namespace moiety {

// A matrix and a bias.
struct Affine {
  Affine(int64_t outputs, int64_t inputs, const Declarer& declare)
      : weight(declare.matrix("weight", outputs, inputs)), bias(declare.zeros("bias", outputs)) {}

  Var forward(Tape& tape, const Var& x) const { return ops::linear(tape, x, weight, &bias); }

  Parameter& weight;
  Parameter& bias;
};

}  // namespace moiety
