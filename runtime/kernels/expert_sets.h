#pragma once

#include "runtime/base/portable.h"

namespace moiety::kernels {

// The experts that each kind of token may choose from. Every expert is in a set.
struct ExpertSets {
  static constexpr int kKinds = 3;
  const int32_t* kinds;   // of each token; null if all are of kind 0
  Range of_kind[kKinds];  // two are the same or disjoint

  MOIETY_SHARED Range of_token(int64_t token) const {
    return of_kind[kinds == nullptr ? 0 : kinds[token]];
  }

  MOIETY_SHARED Range around(int64_t expert) const {
    for (const Range& set : of_kind) {
      if (set.begin <= expert && expert < set.end) return set;
    }
    return {};
  }
};

// The sum of a set's entries in a row with a count for each expert.
MOIETY_SHARED int32_t choices_in(Range set, const int32_t* counts) {
  int32_t total = 0;
  for (int64_t expert = set.begin; expert < set.end; ++expert) total += counts[expert];
  return total;
}

}  // namespace moiety::kernels
