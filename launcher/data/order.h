// The order of training samples, as pure functions of a sample's number: there is no state to save
// and no index to build, and no layout can change it.
#pragma once

#include <cstdint>
#include <span>

namespace moiety {

// Where a random permutation of 0..count-1, chosen by `key`, sends `index`.
int64_t permuted(int64_t index, int64_t count, uint64_t key);

struct Draw {
  size_t source;
  int64_t number;  // how many earlier draws were from that source
};

// Interleaves sources evenly, in proportion to their weights.
Draw draw_from_mixture(int64_t number, std::span<const double> weights);

}  // namespace moiety
