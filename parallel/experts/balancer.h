#pragma once

#include <span>

#include "parallel/experts/placement.h"

namespace moiety {

// A placement that evens out these rows per expert over each group's ranks, by swapping experts and
// by replicating busy ones into spare slots. It is `current` where that is nearly even already, or
// where little would be gained. An expert that stays on a rank keeps its slot.
ExpertPlacement rebalanced(const ExpertPlacement& current, const ExpertLayout& layout,
                           std::span<const double> rows);

}  // namespace moiety
