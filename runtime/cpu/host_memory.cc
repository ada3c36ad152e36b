#include "runtime/cpu/host_memory.h"

#include <sys/resource.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <optional>

#include "runtime/base/portable.h"

namespace moiety::cpu {
namespace {

// The number after the word `key`.
std::optional<int64_t> listed_number(const std::filesystem::path& path, const std::string& key) {
  std::ifstream file(path);
  for (std::string word; file >> word;) {
    if (int64_t number = 0; word == key && file >> number) return number;
  }
  return std::nullopt;
}

}  // namespace

HostMemorySurvey survey_host_memory() {
  const int64_t total = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  const auto available_kib = listed_number("/proc/meminfo", "MemAvailable:");
  HostMemorySurvey memory{total, available_kib ? *available_kib * 1024 : total};
  if (rlimit limit{}; getrlimit(RLIMIT_AS, &limit) == 0 && limit.rlim_cur < INT64_MAX) {
    memory.addressable = static_cast<int64_t>(limit.rlim_cur) -
                         listed_number("/proc/self/status", "VmSize:").value_or(0) * 1024;
  }
  // Slurm and containers set their limit on one of the groups that the process is nested in.
  std::ifstream groups("/proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {
    const bool unified = line.starts_with("0::");
    if (!unified && line.find(":memory:") == std::string::npos) continue;
    std::filesystem::path folder = unified ? "/sys/fs/cgroup" : "/sys/fs/cgroup/memory";
    for (const auto& name : std::filesystem::path(line.substr(line.find('/')))) {
      folder /= name.relative_path();
      std::ifstream file(folder / (unified ? "memory.max" : "memory.limit_in_bytes"));
      int64_t limit = 0;
      if (!(file >> limit)) continue;
      const auto used = listed_number(folder / "memory.stat", unified ? "anon" : "total_rss");
      memory.total = smaller(memory.total, limit);
      memory.available = smaller(memory.available, limit - used.value_or(0));
    }
  }
  return memory;
}

}  // namespace moiety::cpu
