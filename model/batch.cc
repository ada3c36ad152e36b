#include "model/batch.h"

#include <algorithm>

#include "runtime/kernels/team.h"

namespace moiety {

void Batch::append(std::span<const int32_t> sample) {
  const auto end = std::ranges::find(sample, kPadding);
  if (end - sample.begin() < 2) return;
  tokens.insert(tokens.end(), sample.begin(), end - 1);
  targets.insert(targets.end(), sample.begin() + 1, end);
  lengths.push_back(end - sample.begin() - 1);
}

int64_t Batch::target_count() const {
  return std::ssize(targets) - std::ranges::count(targets, kernels::kNone);
}

}  // namespace moiety
