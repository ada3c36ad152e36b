#pragma once

#include <memory>

#include "launcher/config/config.pb.h"
#include "parallel/communicator.h"

namespace moiety {

// How the settings apply to a rank, real or planned. `memory_bytes` is its share of its device's.
DType precision_of(const config::Run& run, bool gpu);
int64_t memory_budget_of(const config::Run& run, bool gpu, int64_t memory_bytes);

// A rank's device, and its link to the others.
struct Backend {
  std::unique_ptr<Device> device;
  std::unique_ptr<Communicator> communicator;
  DType precision = DType::kF32;
  int64_t memory_budget = 0;  // bytes that the rank may plan to use
  bool uses_host_memory = false;
};

// All ranks call this together. GPUs that were given but do not work are an error.
Backend start_backend(World& world, const config::Run& run);

}  // namespace moiety
