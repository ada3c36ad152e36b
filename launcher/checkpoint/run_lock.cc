#include "launcher/checkpoint/run_lock.h"

#include <unistd.h>

#include <iostream>
#include <thread>

#include "launcher/job/resources.h"
#include "runtime/core/error.h"

namespace moiety {

namespace fs = std::filesystem;

RunLock::RunLock(const RunFolder& folder, const World& world) {
  world.together("locking the run's folder", [&] {
    if (world.leads()) take(folder);
  });
  world.together("locking the run's folder", [&] {
    // NFS may take a moment to show a new file on another host.
    for (int attempt = 0; !fs::exists(folder.lock()); ++attempt) {
      if (attempt == 30) {
        refuse(folder.path().string(), " cannot be seen from ", host_name(),
               ". Choose an output on a file system that all ranks share");
      }
      std::this_thread::sleep_for(std::chrono::milliseconds(100));
    }
  });
}

void RunLock::take(const RunFolder& folder) {
  const std::string name = folder.path();
  std::error_code error;
  fs::create_directories(folder.path(), error);
  if (error) refuse("cannot create the output folder ", name, ": ", error.message());
  for (const fs::path& file : {folder.config(), folder.metrics()}) {
    if (fs::exists(file) && !fs::exists(folder.lock()) && folder.checkpoints().empty()) {
      refuse(name, " is not a run's folder, and its ", file.filename().string(),
             " would be overwritten. Choose another output");
    }
  }
  OutputFile& file = file_.emplace(folder.lock(), OutputFile::Mode::kOpenOrCreate);
  // The ranks of an mpirun that was killed take a second or two to notice.
  OutputFile::Lock result = file.try_lock(0);
  for (int attempt = 0; result == OutputFile::Lock::kHeldByAnother; ++attempt) {
    if (attempt == 30) {
      refuse(name, " is in use: it is locked by another job (", read_small_file(folder.lock()),
             "). Stop that job, or choose another output");
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(100));
    result = file.try_lock(0);
  }
  if (result == OutputFile::Lock::kUnsupported) {
    std::cout << "note: the file system has no locks, so nothing keeps a second job out of " << name
              << std::endl;
  }
  const char* job = std::getenv("SLURM_JOB_ID");
  file.truncate(0);
  file.append(concat("process ", getpid(), " on ", host_name(),
                     job == nullptr ? "" : concat(", Slurm job ", job)));
}

}  // namespace moiety
