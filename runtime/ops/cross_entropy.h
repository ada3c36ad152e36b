#pragma once

#include "runtime/autograd/tape.h"

namespace moiety::ops {

// The output head and its loss, summed over the rows whose int32 target is not kNone. Works on a
// few rows at a time, gradient included, so the full logits never exist. If the tape is
// recording, it adds to the head's gradient at once.
void head_cross_entropy(Tape& tape, const Var& x, const Parameter& head, const Tensor& targets,
                        const LossTerm& term);

}  // namespace moiety::ops
