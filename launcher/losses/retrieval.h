#pragma once

#include "launcher/losses/pairs.h"

namespace moiety {

// Sums over pairs. Those of a side are for its queries among the other side.
struct RetrievalSums {
  double pairs = 0;
  double loss = 0;
  std::array<double, 2> first{};          // queries whose best match is right
  std::array<double, 2> in_first_five{};  // or one of their best five
};

// This rank's share, with the pairs of all ranks as candidates. A match is right if any pair joins
// it to the query, and equal candidates count once. All ranks call this together.
RetrievalSums score_retrieval(const LocalModel& model, const Pairs& own);

}  // namespace moiety
