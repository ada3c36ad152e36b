// The softmax of attention to keys that were selected for each query.
#pragma once

#include "runtime/kernels/team.h"

namespace moiety::kernels {

// One team for each query and head. In backward, a query's rows of scores are followed by as many
// of the weights' gradient, and `out` gets the scores' gradient and then the weights.
struct SelectedSoftmax {
  Matrix scores;  // fp32, not yet scaled. They are overwritten
  Matrix out;
  const int32_t* counts;  // for each query, of the columns that hold a key
  int64_t heads, width;
  float scale;
  bool backward;
  Matrix tops = {};  // fp32 [heads, queries], for the largest scores

  MOIETY_SHARED void operator()(const auto& team, int64_t index) const {
    const int64_t query = index / heads;
    const int64_t row = backward ? index + query * heads : index;
    float* own = scores.fp32_row(row);
    const auto score = [&, count = static_cast<float>(counts[query])](auto at) {
      return where_less(at.columns(), count, at.load(own) * scale, -kInfinity);
    };
    const float top = team.max(width, score);
    if (tops.present()) team.set(tops.fp32_row(index % heads) + query, top);
    const float share = 1 / team.sum(width, [&](auto at) {
      const auto term = exp(score(at) - top);
      at.store(own, term);
      return term;
    });
    const float* incoming = scores.fp32_row(backward ? row + heads : row);
    const float mean =
        backward ? share * dot(team, width, static_cast<const float*>(own), incoming) : 0;
    team.each(width, [&](auto at) {
      const auto weight = at.load(own) * share;
      if (backward) at.store(team.row(out, row), weight * (at.load(incoming) - mean) * scale);
      at.store(team.row(out, backward ? row + heads : row), weight);
    });
  }
};

// sums[q] = the sum of query q's rows of weights, in fp32.
struct SumHeads {
  Matrix weights, sums;
  int64_t heads, width;

  MOIETY_SHARED void operator()(const auto& team, int64_t query) const {
    team.each(width, [&](auto at) {
      auto total = at.fill(0);
      for (int64_t head = 0; head < heads; ++head)
        total = total + at.load(team.row(weights, query * heads + head));
      at.store(sums.fp32_row(query), total);
    });
  }
};

}  // namespace moiety::kernels
