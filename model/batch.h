#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace moiety {

// Fills a sample that is shorter than the rest.
inline constexpr int32_t kPadding = -1;

// Sequences laid end to end, on the host. It may be empty.
struct Batch {
  std::vector<int32_t> tokens;
  std::vector<int32_t> targets;  // kernels::kNone where there is no loss
  std::vector<int64_t> lengths;

  // A sample of n + 1 tokens gives n inputs and, shifted by one, their targets. Padding at its end
  // is left out, so it counts nowhere.
  void append(std::span<const int32_t> sample);

  int64_t target_count() const;
};

}  // namespace moiety
