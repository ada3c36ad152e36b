#pragma once

#include "runtime/autograd/tape.h"
#include "runtime/kernels/expert_sets.h"
#include "runtime/ops/sequences.h"

namespace moiety::ops {

struct RouteOptions {
  int32_t k = 1;
  bool by_sigmoid = false;
  bool renormalize = false;
  Tensor bias = {};  // fp32, added to the scores for choosing only; may be undefined
  // A token chooses in the best `top_groups` of so many equal groups of experts.
  int32_t groups = 1, top_groups = 1;
  bool groups_by_best = false;  // whether a group counts as its best expert, and not its best two
  // If there are sets, a token of kind i has scores only in set i. `kinds` is int32 [tokens], or
  // undefined if all are 0.
  std::vector<Range> sets = {};
  Tensor kinds = {};
  Sequences sequences = {};  // if given, the choices are counted
};

// What the router's losses leave for the backward pass of `route`.
struct SharesGradient {
  Tensor by_sequence;  // fp32, for each share of a token and then for its z term
  Tensor sequence_of;
};

struct Routing {
  RouteOptions options;
  Var logits;      // fp32 [tokens, experts], minus infinity outside a token's set
  Tensor scores;   // their softmax or sigmoid
  Tensor choices;  // int32 [tokens, k], best first
  Var gates;       // fp32 [tokens, k]
  Tensor counts;   // int32 [sequences, experts]: how often each sequence chose each expert
  // fp32, for each token: the factor that scales its scores to shares, and its logits' log-sum-exp.
  Tensor to_shares, log_sums;
  std::shared_ptr<SharesGradient> dshares;

  int64_t experts() const { return logits.value.width(); }
  kernels::ExpertSets sets() const;
};

Routing route(Tape& tape, const Var& logits, const RouteOptions& options);

// Each gate times its expert's element of `scales`.
Var scale_gates(Tape& tape, const Routing& routing, const Parameter& scales);

// The counts of the choices that the router would have made without its bias.
Tensor unbiased_counts(const Routing& routing, const Sequences& sequences);

// The choices, with kNone for each that is past its expert's capacity in its sequence:
// factor · tokens · k / experts of its set, rounded up. A factor of 0 drops nothing.
Tensor apply_capacity(const Routing& routing, const Sequences& sequences, double factor);

// Adds each expert's `counts` of choices, before and after that dropping, to fp64 totals.
void tally_load(const Routing& routing, const Tensor& counts, const Sequences& sequences,
                double factor, const Tensor& chosen, const Tensor& computed);

}  // namespace moiety::ops
