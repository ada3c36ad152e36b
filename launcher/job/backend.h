#pragma once

#include <memory>

#include "launcher/config/config.pb.h"
#include "parallel/communicator.h"

namespace moiety {

// What a rank plans to use. The rest is for libraries, the system and gaps between blocks.
inline constexpr int kGpuMemoryPercent = 88;
inline constexpr int kCpuMemoryPercent = 80;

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
