#pragma once

#include <optional>

#include "launcher/config/run_folder.h"
#include "parallel/comm/world.h"
#include "runtime/io/file.h"

namespace moiety {

// Keeps other jobs out of a run's folder. The kernel holds the lock for the leading rank, so it
// outlives the job only on a file server, and only if the rank's host dies.
class RunLock {
 public:
  // Makes the folder. Refuses one that is in use, that holds another program's files of our names,
  // or that some rank cannot see. All ranks construct it together.
  RunLock(const RunFolder& folder, const World& world);

 private:
  void take(const RunFolder& folder, double most_wait_s);
  // For a lock that another process holds. Refuses the folder unless that one proves to be dead.
  OutputFile::Lock outwait_dead_host(const RunFolder& folder, double most_wait_s);

  std::optional<OutputFile> file_;
};

}  // namespace moiety
