#pragma once

#include "runtime/kernels/team.h"

namespace moiety::kernels {

// The scores of a block of queries against a run of keys, one such block after another for each
// head. Query q stands at key `diagonal + q`, and sees it and the `window - 1` keys before it.
struct ScoreBlock {
  Matrix scores;  // fp32, not yet scaled
  int64_t queries, keys, diagonal, window;
  float scale;
  float* lse;  // for head h and query q: lse[q · query_step + h · head_step]
  int64_t query_step, head_step;

  MOIETY_SHARED int64_t lse_index(int64_t row) const {
    return row % queries * query_step + row / queries * head_step;
  }

  // Sets the scores of a row's hidden keys to minus infinity. There are few, so this costs less
  // than a test in each pass. Returns a function that loads the row's scaled scores.
  MOIETY_SHARED auto masked(const auto& team, int64_t row) const {
    float* values = scores.fp32_row(row);
    const int64_t end = diagonal + row % queries + 1;
    team.each_index(end - window, [&](int64_t key) { values[key] = -kInfinity; });
    team.each_index(keys - end, [&](int64_t key) { values[end + key] = -kInfinity; });
    team.sync();
    return [values, factor = scale](auto at) { return at.load(values) * factor; };
  }
};

// In fp32, `weights` may be the scores.
//
// If queries meet their keys a run at a time, `earlier` is their output so far, in fp32. The lse
// then grows to cover this run too, and that output shrinks to its share.
struct MaskedSoftmax {
  ScoreBlock block;
  Matrix weights;
  Matrix earlier = {};

  MOIETY_SHARED void operator()(const auto& team, int64_t row) const {
    const auto score = block.masked(team, row);
    float* terms = block.scores.fp32_row(row);
    float* lse = block.lse + block.lse_index(row);
    const float before = earlier.present() ? *lse : -kInfinity;
    const float top = fmaxf(before, team.max(block.keys, score));
    const float of_earlier = earlier.present() ? expf(before - top) : 0.0F;
    const float total = of_earlier + team.sum(block.keys, [&](auto at) {
      const auto term = exp(score(at) - top);
      at.store(terms, term);
      return term;
    });
    const float share = 1.0F / total;
    auto* out = team.row(weights, row);
    team.each(block.keys, [&](auto at) { at.store(out, at.load(terms) * share); });
    if (earlier.present()) {
      float* sums = earlier.fp32_row(row);
      team.each(earlier.stride,
                [&](auto at) { at.store(sums, at.load(sums) * (of_earlier * share)); });
      team.sync();
    }
    team.set(lse, top + logf(total));
  }
};

// dscores = weights · (dweights - out · dout) · scale, with the weights rebuilt. In fp32, `weights`
// may be the scores and `dscores` may be `dweights`.
struct MaskedSoftmaxBackward {
  ScoreBlock block;
  Matrix dweights;  // fp32
  Matrix weights, dscores;
  Matrix out, dout;  // of the block's first head, with rows of `size` for each
  int64_t size;

  MOIETY_SHARED void operator()(const auto& team, int64_t row) const {
    const auto score = block.masked(team, row);
    const float lse = block.lse[block.lse_index(row)];
    const int64_t query = row % block.queries;
    const int64_t column = row / block.queries * block.head_step * size;
    const float row_term =
        dot(team, size, team.row(out, query) + column, team.row(dout, query) + column);
    const float* incoming = dweights.fp32_row(row);
    auto* rebuilt = team.row(weights, row);
    auto* outgoing = team.row(dscores, row);
    team.each(block.keys, [&, scale = block.scale](auto at) {
      const auto weight = exp(score(at) - lse);
      at.store(outgoing, weight * (at.load(incoming) - row_term) * scale);
      at.store(rebuilt, weight);
    });
  }
};

// Where a block's scores find their bias, in a table [heads, kinds of query, kinds of key]. The
// pointers start at the block's first head, query and key.
struct ScoreKinds {
  const float* of_queries;
  const float* of_keys;
  int64_t count;

  MOIETY_SHARED int64_t entry(const ScoreBlock& block, int64_t row) const {
    const auto kind = static_cast<int64_t>(of_queries[row % block.queries]);
    return (row / block.queries * block.head_step * count + kind) * count;
  }
};

// Adds the bias to scores that are not yet scaled, before the softmax of either pass.
struct AddScoreBias {
  ScoreBlock block;
  ScoreKinds kinds;
  const float* table;

  MOIETY_SHARED void operator()(const auto& team, int64_t row) const {
    const float* biases = table + kinds.entry(block, row);
    float* scores = block.scores.fp32_row(row);
    const float unscale = 1.0F / block.scale;
    team.each(block.keys, [&](auto at) {
      auto bias = at.fill(0);
      for (int64_t kind = 0; kind < kinds.count; ++kind) {
        bias = where_equal(at.load(kinds.of_keys), static_cast<float>(kind), biases[kind], bias);
      }
      at.store(scores, at.load(scores) + bias * unscale);
    });
  }
};

// `parts` is fp32, with a table for each query, and starts as zeros.
struct ScoreBiasBackward {
  ScoreBlock block;
  ScoreKinds kinds;
  Matrix dscores, parts;

  MOIETY_SHARED void operator()(const auto& team, int64_t row) const {
    float* dbiases = parts.fp32_row(row % block.queries) + kinds.entry(block, row);
    for (int64_t kind = 0; kind < kinds.count; ++kind) {
      const float total = team.sum(block.keys, [&](auto at) {
        return where_equal(at.load(kinds.of_keys), static_cast<float>(kind),
                           at.load(team.row(dscores, row)), 0.0F);
      });
      team.each_index(1, [&](int64_t) { dbiases[kind] += total / block.scale; });
    }
  }
};

}  // namespace moiety::kernels
