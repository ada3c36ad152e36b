#include "launcher/job/resources.h"

#include <sched.h>
#include <unistd.h>

#include <array>
#include <cstdlib>
#include <cstring>
#include <filesystem>

#include "runtime/base/error.h"

namespace moiety {

std::optional<std::string> sign_of_gpus() {
  if (const char* listed = std::getenv("CUDA_VISIBLE_DEVICES")) {
    // These are the ways in which users and Slurm say "no GPUs".
    const std::string value = listed;
    if (value.empty() || value == "-1" || value == "NoDevFiles") return std::nullopt;
    return "CUDA_VISIBLE_DEVICES=" + value;
  }
  for (const char* name : {"SLURM_STEP_GPUS", "SLURM_JOB_GPUS"}) {
    const char* value = std::getenv(name);
    if (value != nullptr && *value != '\0') return concat(name, "=", value);
  }
  // Slurm would have said so; the node's GPUs belong to other jobs.
  if (std::getenv("SLURM_JOB_ID") != nullptr) return std::nullopt;
  for (int index = 0; index < 16; ++index) {
    std::string file = concat("/dev/nvidia", index);
    if (std::filesystem::exists(file)) return file;
  }
  return std::nullopt;
}

int thread_share(const World& world) {
  cpu_set_t own{};
  sched_getaffinity(0, sizeof own, &own);
  const std::string host = host_name();
  int sharers = 0;
  for (const std::string& other : world.gather_to_all(
           std::string(reinterpret_cast<const char*>(&own), sizeof own) + host, "sharing cores")) {
    cpu_set_t common;
    memcpy(&common, other.data(), sizeof common);
    CPU_AND(&common, &common, &own);
    if (other.substr(sizeof own) == host && CPU_COUNT(&common) > 0) ++sharers;
  }
  return std::max(1, CPU_COUNT(&own) / std::max(1, sharers));
}

// One thread launches kernels and one reads data. NCCL's proxy spins while it serves a network.
std::optional<std::string> shortage_of_cpus(int64_t cpus, int ranks) {
  const int wanted = ranks == 1 ? 2 : 3;
  if (cpus >= wanted) return std::nullopt;
  return concat("a rank has ", cpus, cpus == 1 ? " CPU" : " CPUs", " for launching kernels",
                ranks == 1 ? "" : ", NCCL's proxy", " and reading data, so its GPU may idle. ",
                "Give each at least ", wanted, ": mpirun --bind-to none, or srun --cpus-per-task");
}

}  // namespace moiety
