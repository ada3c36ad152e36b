#pragma once

#include "runtime/autograd/tape.h"
#include "runtime/ops/sequences.h"

namespace moiety::ops {

// Experts' outputs before gating. `position` ([tokens, k]) gives each choice's row, or kNone.
struct UnmixedOutputs {
  Var rows;
  Tensor position;
};

// Sums each token's outputs by their gates. The loss is, summed over sequences, the mean squared
// cosine between two outputs of one token.
Var mix_with_diversity(Tape& tape, const UnmixedOutputs& outputs, const Var& gates,
                       const Sequences& sequences, const LossTerm& term);

// The loss is the mean squared cosine between distinct rows of an fp32 weight.
void row_diversity(Tape& tape, const Parameter& weight, const LossTerm& term);

}  // namespace moiety::ops
