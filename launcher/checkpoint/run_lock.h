#pragma once

#include <optional>

#include "launcher/config/run_folder.h"
#include "parallel/world.h"
#include "runtime/io/file.h"

namespace moiety {

// Keeps other jobs out of a run's folder. The kernel holds the lock for the leading rank, so it
// cannot outlive the job.
class RunLock {
 public:
  // Makes the folder. Refuses one that is in use, that holds another program's files of our names,
  // or that some rank cannot see. All ranks construct it together.
  RunLock(const RunFolder& folder, const World& world);

 private:
  void take(const RunFolder& folder);

  std::optional<OutputFile> file_;
};

}  // namespace moiety
