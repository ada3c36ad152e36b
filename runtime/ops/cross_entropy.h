#pragma once

#include "runtime/autograd/tape.h"

namespace moiety::ops {

// How many rows of logits exist at once. It is the tiling's choice unless some are `planned`.
int64_t logit_rows_at_once(const Tiling& tiling, int64_t vocabulary, int64_t planned = 0);
// A GPU's GEMMs run in waves of about 128 tiles, which multiples of this many rows fill.
inline constexpr int64_t kLogitRowsInWave = 2048;

// logits = cap · tanh(logits / cap), in place, unless `cap` is 0. `slopes` gets the derivative.
void cap_logits(Stream& stream, const Grid& grid, Matrix logits, float cap, Matrix slopes = {});

struct OutputHead {
  const Parameter& weight;  // [vocabulary, width]
  int64_t planned_rows;     // see logit_rows_at_once
  float cap;                // see cap_logits

  OutputHead(const Parameter& matrix, int64_t rows = 0, float most = 0)
      : weight(matrix), planned_rows(rows), cap(most) {}
};

// A second term for the rows with targets: T² · KL(teacher ‖ student) at the temperature T.
struct Distillation {
  const Parameter* head = nullptr;  // the teacher's; null if there is none
  Tensor inputs = {};               // of that head, for the same rows
  float temperature = 1;
  LossTerm term = {};
  float cap = 0;  // of its logits
};

// The output head and its loss, summed over the rows whose int32 target is not kNone. Works on a
// few rows at a time, gradient included, so the full logits never exist. It adds to the head's
// gradient as it goes. The last `postponed` rows are left to backward, to hide a transfer there.
// `weights`, if given, has an fp32 factor for each row's loss. A teacher's logits come and go with
// the head's, and both terms share the head's GEMMs.
void head_cross_entropy(Tape& tape, const Var& x, const OutputHead& head, const Tensor& targets,
                        const LossTerm& term, int64_t postponed = 0, const Tensor& weights = {},
                        const Distillation& teacher = {});

// fp32 [rows]: the log-probability that the head gives each row's target, or 0 for kNone. It is for
// losses whose gradient is not known in advance, so backward computes the logits again.
Var log_probabilities(Tape& tape, const Var& x, const OutputHead& head, const Tensor& targets);

}  // namespace moiety::ops
