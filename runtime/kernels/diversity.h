// Both diversity losses are a mean squared cosine, and so a function of a Gram matrix.
#pragma once

#include "runtime/kernels/team.h"

namespace moiety::kernels {

// On a Gram matrix's diagonal, marks a vector that was not computed.
inline constexpr float kAbsent = -1;

// Sums a token's k expert outputs by their gates, and writes their k × k Gram matrix.
struct MixOutputs {
  Matrix outputs, mixed;
  const int32_t* position;
  const float* gates;
  float* grams;
  int64_t width;
  int32_t k;

  MOIETY_SHARED void operator()(const auto& team, int64_t token) const {
    const int32_t* rows = position + token * k;
    team.each(width, [&](auto at) {
      auto total = at.fill(0);
      for (int32_t j = 0; j < k; ++j) {
        if (rows[j] == kNone) continue;
        total = total + at.load(team.row(outputs, rows[j])) * gates[token * k + j];
      }
      at.store(team.row(mixed, token), total);
    });
    float* gram = grams + token * k * k;
    for (int64_t i = 0; i < k; ++i) {
      for (int64_t j = 0; j <= i; ++j) {
        const float product =
            rows[i] == kNone || rows[j] == kNone
                ? kAbsent
                : dot(team, width, team.row(outputs, rows[i]), team.row(outputs, rows[j]));
        team.set(gram + i * k + j, product);
        team.set(gram + j * k + i, product);
      }
    }
  }
};

// One team for each row i of each n × n Gram matrix. Writes the sum of its squared cosines with
// the other rows and their number. The gradient of the whole matrix's sum for vector i, times
// `scale`, is the sum over j of coefficients[i, j] · vector j.
struct SquaredCosines {
  const float* grams;
  float* coefficients;
  float* sums_and_counts;
  int64_t n;
  float scale;

  MOIETY_SHARED void operator()(const auto& team, int64_t row) const {
    team.each_index(1, [&](int64_t) {
      constexpr float kEpsilon = 1e-12F;
      const int64_t i = row % n;
      const float* gram = grams + (row - i) * n;
      float* out = coefficients + row * n;
      const float own = gram[i * n + i];
      float sum = 0;
      float count = 0;
      for (int64_t j = 0; j < n; ++j) {
        const float other = gram[j * n + j];
        out[j] = 0;
        if (j == i || own == kAbsent || other == kAbsent) continue;
        const float ratio = gram[i * n + j] / ((own + kEpsilon) * (other + kEpsilon));
        out[j] = 4 * scale * ratio;
        sum += ratio * gram[i * n + j];
        count += 1;
      }
      out[i] = -4 * scale * sum / (own + kEpsilon);
      sums_and_counts[2 * row] = sum;
      sums_and_counts[2 * row + 1] = count;
    });
  }
};

// One team for each sequence.
struct MeanOfPairs {
  const float* sums_and_counts;
  float* means;

  MOIETY_SHARED void operator()(const auto& team, int64_t row) const {
    team.set(means + row, sums_and_counts[2 * row] / fmaxf(1, sums_and_counts[2 * row + 1]));
  }
};

struct MixOutputsBackward {
  MixOutputs forward;
  Matrix dmixed, doutputs;
  float* dgates;
  const float* coefficients;
  const float* sums_and_counts;  // for each sequence
  const int32_t* sequence_of;

  MOIETY_SHARED void operator()(const auto& team, int64_t token) const {
    const int32_t k = forward.k;
    const int32_t* rows = forward.position + token * k;
    const auto* incoming = team.row(dmixed, token);
    const float per_pair = 1.0F / fmaxf(1, sums_and_counts[2 * sequence_of[token] + 1]);
    for (int64_t i = 0; i < k; ++i) {
      const int64_t choice = token * k + i;
      if (rows[i] == kNone) {
        team.set(dgates + choice, 0.0F);
        continue;
      }
      team.set(dgates + choice, team.sum(forward.width, [&](auto at) {
        auto push = at.fill(0);
        for (int32_t j = 0; j < k; ++j) {
          if (rows[j] == kNone) continue;
          push = push + at.load(team.row(forward.outputs, rows[j])) * coefficients[choice * k + j];
        }
        const auto dy = at.load(incoming);
        at.store(team.row(doutputs, rows[i]), dy * forward.gates[choice] + push * per_pair);
        return dy * at.load(team.row(forward.outputs, rows[i]));
      }));
    }
  }
};

}  // namespace moiety::kernels
