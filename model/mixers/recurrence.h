#pragma once

#include "model/nn/linear.h"
#include "model/nn/module.h"

namespace moiety {

struct RecurrenceSpec {
  using Built = class Recurrence;

  int64_t width;
  ops::RecurrentHeads heads;
  bool delta_rule;  // Gated DeltaNet, or else Mamba-2
  int64_t taps;
  bool convolution_bias;
  Bias bias;
  float epsilon;
  float least_step, most_step;

  bool operator==(const RecurrenceSpec&) const = default;
};

// Gated DeltaNet or Mamba-2. The projections' columns are in the order of the published models:
// [q, k, v, z] and [b, a] in DeltaNet, and [z, x, B, C, dt] in Mamba.
class Recurrence final : public Module {
 public:
  Recurrence(const RecurrenceSpec& spec, const Scope& scope);

  AsyncVar forward(Tape& tape, const Pass& pass, const Var& x) const override;
  Cost cost(const Workload& work) const override;

 private:
  ops::RecurrenceInputs views_of(const Var& projected, const Var& gates) const;
  Var mix(Tape& tape, const Pass& pass, const ops::RecurrenceInputs& inputs) const;

  RecurrenceSpec spec_;
  Linear input_;
  std::optional<Linear> gates_;
  ops::RecurrenceWeights weights_;
  const Parameter& norm_;
  Linear output_;
};

}  // namespace moiety
