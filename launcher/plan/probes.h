// Timing small pieces of work on a device, for `plan` and `doctor`.
#pragma once

#include <functional>

#include "runtime/core/tensor.h"

namespace moiety {

// How often to run something, and which time counts: 0 is the fastest, and 0.5 the median.
struct Timing {
  int rounds;
  double place;
};

double seconds_of(Stream& stream, Timing timing, const std::function<void()>& queue_work);

// The rate of a · bᵀ.
double gemm_flops(const Tensor& a, const Tensor& b, Timing timing);

}  // namespace moiety
