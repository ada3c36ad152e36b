#include "launcher/generate/sampling.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <set>
#include <utility>
#include <vector>

#include "runtime/base/error.h"

namespace moiety {
namespace {

// Tokens from the heaviest down, and of equals the lower first. Sorting a large vocabulary would
// take longer than a small model does, so only the bucket that a search ends in is sorted.
class Ranking {
 public:
  struct Place {
    int32_t token;
    double weight_so_far;  // with its own
  };

  // Weights are at most 1.
  explicit Ranking(const std::vector<float>& weights) : weights_(weights), sums_(bucket_of(1) + 1) {
    for (const float weight : weights) sums_[bucket_of(weight)] += weight;
  }

  // The first token that takes the sum of the weights past `weight`, or else the last with any.
  Place past(double weight) const {
    size_t last = sums_.size() - 1;
    double before = 0;
    double sum = 0;
    for (size_t bucket = sums_.size(); bucket-- > 0 && sum <= weight;) {
      if (sums_[bucket] == 0) continue;
      last = bucket;
      before = std::exchange(sum, sum + sums_[bucket]);
    }
    std::vector<int32_t> tokens;
    for (int32_t token = 0; token < std::ssize(weights_); ++token) {
      if (bucket_of(weights_[token]) == last) tokens.push_back(token);
    }
    std::ranges::stable_sort(tokens, std::greater<>(),
                             [&](int32_t each) { return weights_[each]; });
    Place place{0, before};
    for (const int32_t token : tokens) {
      place = {token, place.weight_so_far + weights_[token]};
      if (place.weight_so_far > weight) break;
    }
    return place;
  }

 private:
  // The bits of positive floats are in their order.
  static size_t bucket_of(float weight) { return std::bit_cast<uint32_t>(weight) >> 16U; }

  const std::vector<float>& weights_;
  std::vector<double> sums_;
};

// The least of the `count` largest.
float least_of_top(std::span<const float> logits, int64_t count) {
  if (count <= 0 || count >= std::ssize(logits)) return -INFINITY;
  std::vector<float> top(count);
  std::ranges::partial_sort_copy(logits, top, std::greater<>());
  return top.back();
}

}  // namespace

void penalize_repeats(std::span<float> logits, std::span<const int32_t> seen, double penalty) {
  if (penalty == 1) return;
  const auto factor = static_cast<float>(penalty);
  for (const int32_t token : std::set<int32_t>(seen.begin(), seen.end())) {
    if (token < 0) continue;  // an item's mark
    logits[token] = logits[token] < 0 ? logits[token] * factor : logits[token] / factor;
  }
}

int32_t sample_token(std::span<const float> logits, const Sampling& sampling, double fraction) {
  const auto best = std::ranges::max_element(logits);
  if (!std::isfinite(*best)) fail("the model's logits are not finite");
  if (sampling.temperature == 0) return static_cast<int32_t>(best - logits.begin());

  std::vector<float> weights(logits.size());
  const float least = least_of_top(logits, sampling.top_k);
  double total = 0;
  double likely = 0;  // of the tokens that min_p keeps
  for (size_t token = 0; token < logits.size(); ++token) {
    if (logits[token] < least) continue;
    weights[token] = std::exp(static_cast<float>((logits[token] - *best) / sampling.temperature));
    total += weights[token];
    if (weights[token] >= sampling.min_p) likely += weights[token];
  }
  if (std::isnan(total)) fail("the model's logits are not finite");
  if (sampling.top_p < 1 || sampling.min_p > 0) {
    const Ranking ranking(weights);
    // The tokens kept are the fewest that reach this share, not pass it.
    const double kept = ranking.past(std::nextafter(total * sampling.top_p, 0)).weight_so_far;
    return ranking.past(fraction * (sampling.min_p > 0 ? std::min(kept, likely) : kept)).token;
  }
  double left = fraction * total;
  for (int32_t token = 0; token < std::ssize(weights); ++token) {
    left -= weights[token];
    if (left < 0) return token;
  }
  return static_cast<int32_t>(best - logits.begin());
}

}  // namespace moiety
