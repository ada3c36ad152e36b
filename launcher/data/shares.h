#pragma once

#include <vector>

#include "parallel/comm/world.h"
#include "runtime/base/portable.h"

namespace moiety {

// This rank's micro-batches of some samples. Every rank gets as many, some perhaps empty, since all
// must join each all-to-all.
inline std::vector<Range> micro_batches_of(Range samples, const World& world, int64_t micro_batch) {
  const int64_t count = divide_up(divide_up(samples.size(), world.size()), micro_batch);
  std::vector<Range> parts(count);
  for (int64_t index = 0; index < count; ++index) {
    parts[index] = samples.part(world.rank(), world.size()).part(index, count);
  }
  return parts;
}

}  // namespace moiety
