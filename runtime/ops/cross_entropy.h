#pragma once

#include "runtime/autograd/tape.h"

namespace moiety::ops {

// The output head and its loss, summed over the rows whose int32 target is not kNone. Works on a
// few rows at a time, gradient included, so the full logits never exist. It adds to the head's
// gradient as it goes. The last `postponed` rows are left to backward, to hide a transfer there.
// `weights`, if given, has an fp32 factor for each row's loss.
void head_cross_entropy(Tape& tape, const Var& x, const Parameter& head, const Tensor& targets,
                        const LossTerm& term, int64_t postponed = 0, const Tensor& weights = {});

}  // namespace moiety::ops
