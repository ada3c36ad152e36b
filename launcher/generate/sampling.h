#pragma once

#include <cstdint>
#include <span>

namespace moiety {

struct Sampling {
  double temperature = 1;  // 0 takes the likeliest token
  double top_p = 1;        // keeps the fewest likeliest tokens that have this much probability
};

// `fraction` is uniform in [0, 1).
int32_t sample_token(std::span<const float> logits, const Sampling& sampling, double fraction);

}  // namespace moiety
