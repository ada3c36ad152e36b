#pragma once

#include <memory>

#include "launcher/config/config.pb.h"
#include "parallel/comm/communicator.h"

namespace moiety {

// How the settings apply to a rank, real or planned.
DType precision_of(const config::Run& run, bool gpu);
// What the pool may take of a GPU with this much memory, and what a rank may of its share of a
// host.
int64_t usable_gpu_bytes(int64_t total);
int64_t usable_host_bytes(const config::Run& run, bool gpu, int64_t share);

// A rank's device, and its link to the others.
struct Backend {
  std::unique_ptr<Device> device;
  std::unique_ptr<Communicator> communicator;
  DType precision = DType::kF32;
  int gpu_capability = 0;  // times 10; 0 for the CPU
  int64_t sharers = 1;     // the ranks on this device
  // That the rank may plan to use, if nothing else has taken them. On the CPU they are the same
  // bytes.
  int64_t device_bytes = 0;
  int64_t host_bytes = 0;
};

// All ranks call this together. GPUs that were given but do not work are an error.
Backend start_backend(World& world, const config::Run& run);

}  // namespace moiety
