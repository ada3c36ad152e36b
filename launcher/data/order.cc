#include "launcher/data/order.h"

#include <bit>
#include <numeric>
#include <utility>

#include "runtime/base/random.h"

namespace moiety {

// A Feistel network permutes the numbers of an even count of bits. Applying it again until the
// result is below `count` permutes just those.
int64_t permuted(int64_t index, int64_t count, uint64_t key) {
  constexpr uint64_t kRounds = 8;
  const auto half_bits = static_cast<uint64_t>(std::bit_width<uint64_t>(count) + 1) / 2;
  const uint64_t mask = (uint64_t{1} << half_bits) - 1;
  auto value = static_cast<uint64_t>(index);
  do {
    uint64_t left = value >> half_bits;
    uint64_t right = value & mask;
    for (uint64_t round = 0; round < kRounds; ++round) {
      left = std::exchange(right, left ^ (random_bits(key, right * kRounds + round) & mask));
    }
    value = left << half_bits | right;
  } while (std::cmp_greater_equal(value, count));
  return static_cast<int64_t>(value);
}

// Each source takes its share of the draws that the sources before it have left.
Draw draw_from_mixture(int64_t number, std::span<const double> weights) {
  for (size_t source = 0; source + 1 < weights.size(); ++source) {
    const std::span<const double> rest = weights.subspan(source);
    const long double share = weights[source] / std::accumulate(rest.begin(), rest.end(), 0.0L);
    // NOLINTNEXTLINE(bugprone-incorrect-roundings): never negative, and part of the stored order
    const auto taken_of = [&](int64_t draws) { return static_cast<int64_t>(share * draws + 0.5L); };
    if (taken_of(number + 1) > taken_of(number)) return {source, taken_of(number)};
    number -= taken_of(number);
  }
  return {weights.size() - 1, number};
}

}  // namespace moiety
