#include "runtime/cpu/device.h"

#include <sys/mman.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>

#include "runtime/core/error.h"

namespace moiety::cpu {

CpuDevice::CpuDevice(const Options& options)
    : options_(options),
      compute_(options, options.threads),
      communication_(options, 1),
      copying_(options, 1) {}

CpuDevice::~CpuDevice() { pool().trim(); }

std::string CpuDevice::description() const {
  return concat("CPU (", options_.kernels->name, ", ", options_.threads,
                options_.threads == 1 ? " thread)" : " threads)");
}

int64_t CpuDevice::memory_bytes() const {
  int64_t bytes = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  // Slurm and containers set their limit on one of the groups that the process is nested in.
  std::ifstream groups("/proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {
    const bool unified = line.starts_with("0::");
    if (!unified && line.find(":memory:") == std::string::npos) continue;
    std::filesystem::path folder = unified ? "/sys/fs/cgroup" : "/sys/fs/cgroup/memory";
    for (const auto& name : std::filesystem::path(line.substr(line.find('/')))) {
      folder /= name.relative_path();
      std::ifstream file(folder / (unified ? "memory.max" : "memory.limit_in_bytes"));
      if (int64_t limit = 0; file >> limit) bytes = smaller(bytes, limit);
    }
  }
  return bytes;
}

std::byte* CpuDevice::reserve(int64_t bytes) {
  void* segment = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (segment == MAP_FAILED) return nullptr;
  madvise(segment, bytes, MADV_HUGEPAGE);
  return static_cast<std::byte*>(segment);
}

void CpuDevice::unreserve(std::byte* segment, int64_t bytes) {
  communication_.synchronize();
  copying_.synchronize();
  compute_.synchronize();
  munmap(segment, bytes);
}

}  // namespace moiety::cpu
