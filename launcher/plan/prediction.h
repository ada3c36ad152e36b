#pragma once

#include "launcher/plan/hardware.h"
#include "launcher/plan/traffic.h"
#include "runtime/core/trace.h"

namespace moiety {

// One step on a rank of the busiest stage, with the load even. docs/planning.md gives the method.
struct Prediction : MemoryPlan, Transfers {
  double compute_s = 0;
  double bubble_s = 0;  // in which the busiest stage of a pipeline has nothing to do
  // Longest first, and none if it does not fit. On a GPU, they add up to `compute_s`.
  std::vector<NamedTime> kernels = {};

  double step_s() const { return compute_s + exposed_s + bubble_s; }
};

// 6 · the matrix parameters that a token meets, and 6 · layers · heads · head size · the length of
// its sequence or its synthetic document.
double flops_per_token(const config::Run& run, ItemCounts items = {});

Prediction predict(const config::Run& run, const config::Hardware& hardware, int ranks,
                   ItemCounts items = {});
// For a job that has made its choices.
Prediction predict(const config::Run& run, const config::Hardware& hardware, const Resources& ranks,
                   const MemoryPlan& memory_plan, ItemCounts items);

// The same from the modules' costs, with no kernels.
Prediction predict_roughly(const config::Run& run, const config::Hardware& hardware,
                           const Resources& ranks, const MemoryPlan& memory_plan, ItemCounts items);

}  // namespace moiety
