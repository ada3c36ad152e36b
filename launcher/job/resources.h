// Which GPU and how many threads a rank gets.
#pragma once

#include <optional>
#include <string>

#include "parallel/comm/launch.h"
#include "parallel/comm/world.h"

namespace moiety {

// If the job has been given GPUs, what shows it: a variable of the environment, or a device file.
std::optional<std::string> sign_of_gpus();

// A rank that sees one GPU takes it, as under `srun --gpus-per-task=1`. Otherwise ranks on a host
// take its GPUs in turn.
inline int gpu_for(int local_rank, int visible_gpus) { return local_rank % visible_gpus; }

// This rank's share of the cores that it may run on, given the others that may run there too.
int thread_share(const World& world);

// What to tell the user if a GPU's rank has so few CPUs, by thread_share, that the GPU may idle.
std::optional<std::string> shortage_of_cpus(int64_t cpus, int ranks);

}  // namespace moiety
