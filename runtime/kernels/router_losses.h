// The balance, importance and z losses. docs/model.md defines them.
#pragma once

#include "runtime/kernels/expert_sets.h"
#include "runtime/kernels/team.h"

namespace moiety::kernels {

// A token's row of `shares` is its scores scaled to sum 1, and then its z term.
struct RouterShares {
  Matrix logits, scores, shares;
  int64_t experts;

  MOIETY_SHARED void operator()(const auto& team, int64_t token) const {
    const float* in = scores.fp32_row(token);
    float* out = shares.fp32_row(token);
    const float total = 1e-20F + team.sum(experts, [&](auto at) { return at.load(in); });
    team.each(experts, [&](auto at) { at.store(out, at.load(in) / total); });
    const float log_sum = log_sum_exp(team, experts, logits.fp32_row(token));
    team.set(out + experts, log_sum * log_sum);
  }
};

// For one sequence: the three losses, and the gradient for each entry of a token's shares. Balance
// and importance are taken inside each set, which counts by its part of the tokens.
struct BalanceLosses {
  Matrix share_sums, losses, dshares;
  const int32_t* counts;
  const int32_t* sequence_starts;
  ExpertSets sets;
  int64_t experts;
  int32_t k;
  float balance_weight, importance_weight, z_weight;

  MOIETY_SHARED void operator()(const auto& team, int64_t sequence) const {
    const int32_t length = sequence_starts[sequence + 1] - sequence_starts[sequence];
    const float per_row = 1.0F / static_cast<float>(length);
    const int32_t* chosen = counts + sequence * experts;
    float balance = 0;
    float importance = 0;
    for (int64_t first = 0; first < experts; first = sets.around(first).end) {
      const Range set = sets.around(first);
      const float* sums = share_sums.fp32_row(sequence) + first;
      float* gradient = dshares.fp32_row(sequence) + first;
      const auto count = static_cast<float>(set.size());
      const int32_t tokens = set.size() == experts ? length : choices_in(set, chosen) / k;
      const float per_token = 1.0F / static_cast<float>(larger(1, tokens));
      // The gradient's row first holds each expert's share of the choices, times their number.
      team.each_index(set.size(), [&](int64_t expert) {
        gradient[expert] =
            static_cast<float>(chosen[first + expert]) * count * per_token / static_cast<float>(k);
      });
      team.sync();
      balance += dot(team, set.size(), sums, gradient) * per_row;
      const float variation = team.sum(set.size(), [&](auto at) {
        const auto excess = at.load(sums) * per_token - 1.0F / count;
        const auto dmean =
            at.load(gradient) * balance_weight + excess * (2 * count * importance_weight);
        at.store(gradient, dmean * per_row);
        return excess * excess * count;
      });
      importance += variation * (static_cast<float>(tokens) / static_cast<float>(length));
    }
    team.set(dshares.fp32_row(sequence) + experts, z_weight * per_row);
    team.set(losses.fp32_row(sequence), balance);
    team.set(losses.fp32_row(sequence) + 1, importance);
    team.set(losses.fp32_row(sequence) + 2, share_sums.fp32_row(sequence)[experts] * per_row);
  }
};

struct RouterLossesBackward {
  RouterShares forward;
  Matrix dshares, dlogits;
  const int32_t* sequence_of;
  bool by_sigmoid;

  MOIETY_SHARED void operator()(const auto& team, int64_t token) const {
    const int64_t experts = forward.experts;
    const float* logits = forward.logits.fp32_row(token);
    const float* shares = forward.shares.fp32_row(token);
    const float* incoming = dshares.fp32_row(sequence_of[token]);
    const float mean = dot(team, experts, shares, incoming);
    const float log_sum = log_sum_exp(team, experts, logits);
    const float dlog_sum = 2 * log_sum * incoming[experts];
    team.each(experts, [&](auto at) {
      auto gradient = at.load(shares) * (at.load(incoming) - mean);
      if (by_sigmoid) gradient = gradient * (1.0F - at.load(forward.scores.fp32_row(token)));
      at.store(dlogits.fp32_row(token), gradient + exp(at.load(logits) - log_sum) * dlog_sum);
    });
  }
};

}  // namespace moiety::kernels
