#include "launcher/generate/sampling.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "runtime/core/error.h"

namespace moiety {

int32_t sample_token(std::span<const float> logits, const Sampling& sampling, double fraction) {
  const auto best = std::ranges::max_element(logits);
  if (!std::isfinite(*best)) fail("the model's logits are not finite");
  if (sampling.temperature == 0) return static_cast<int32_t>(best - logits.begin());

  struct Candidate {
    float weight;
    int32_t token;
  };
  std::vector<Candidate> candidates;
  candidates.reserve(logits.size());
  double total = 0;
  for (int32_t token = 0; token < std::ssize(logits); ++token) {
    const float weight =
        std::exp(static_cast<float>((logits[token] - *best) / sampling.temperature));
    candidates.push_back({weight, token});
    total += weight;
  }
  if (sampling.top_p < 1) {
    // Tokens this unlikely hold less than 1 - top_p between them, so they need no sorting.
    const double negligible = total * (1 - sampling.top_p) / static_cast<double>(logits.size());
    std::erase_if(candidates, [&](const Candidate& each) { return each.weight < negligible; });
    std::ranges::stable_sort(candidates, std::greater<>(), &Candidate::weight);
    const double wanted = total * sampling.top_p;
    size_t kept = 0;
    for (total = 0; kept < candidates.size() && (kept == 0 || total < wanted); ++kept) {
      total += candidates[kept].weight;
    }
    candidates.resize(kept);
  }
  double left = fraction * total;
  for (const Candidate& candidate : candidates) {
    left -= candidate.weight;
    if (left < 0) return candidate.token;
  }
  return static_cast<int32_t>(best - logits.begin());
}

}  // namespace moiety
