// Fitting a run onto ranks. It is arithmetic alone, so `plan` gives what `train` will do.
#pragma once

#include "launcher/config/config.pb.h"
#include "parallel/expert_group.h"

namespace moiety {

// What the choices depend on. It is the same on all ranks.
struct Resources {
  std::vector<int> hosts;  // a number for each rank
  DType precision = DType::kF32;
  int64_t budget = INT64_MAX / 4;  // bytes on each
  Tiling tiling = kCpuTiling;
  int workers = 1;
  bool has_host_memory = false;  // apart from the budget
};

// In bytes, on the fullest rank.
struct MemoryUse {
  double weights = 0;
  double gradients = 0;
  double optimizer = 0;  // moments, and master weights in bf16
  double activations = 0;
  double buffers = 0;
  double on_host = 0;  // experts that are not resident, and frozen master weights

  double state() const { return weights + gradients + optimizer; }
  double total() const { return state() + activations + buffers; }
};

struct Allotment {
  Layout layout;
  Tactics tactics;
  int64_t micro_batch = 1;
  MemoryUse memory;
};

// Makes every choice that the configuration leaves open. It tries for speed, and gives up spare
// slots, then large micro-batches, then kept activations, then resident experts, until the run
// fits. It may still not.
Allotment allot(const config::Run& run, const Resources& ranks, bool training);

// The ranks on each host, as `parallel.ranks_per_host` states them.
std::vector<int> hosts_in_blocks(int ranks, int ranks_per_host);

std::string in_gib(double bytes);

}  // namespace moiety
