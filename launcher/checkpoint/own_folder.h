#pragma once

#include <mutex>

#include "launcher/config/run_folder.h"
#include "parallel/comm/world.h"
#include "runtime/io/descriptor.h"

namespace moiety {

// Opens a file or folder only for its `Descriptor::path`.
std::unique_ptr<Descriptor> open_path(const std::filesystem::path& name);

// Follows a job's output folder, which may be renamed or removed under it, and its name given to
// another run. The folder is the one that holds the very lock file that the job took. For any
// thread of the leading rank.
class OwnFolder {
 public:
  // As soon as the folder is locked. All ranks construct it together.
  OwnFolder(const config::Run& run, const World& world);

  // The same on all ranks, and on no other job.
  const std::string& job() const { return job_; }

  // If the folder is gone, this makes a new one beside where it was.
  RunFolder locate();
  bool was_lost();

 private:
  void follow(const RunFolder& folder);
  bool is_own(const RunFolder& folder) const;

  const config::Run& run_;
  std::string job_;
  std::filesystem::path first_place_;
  std::mutex mutex_;
  RunFolder folder_;
  std::unique_ptr<Descriptor> lock_;
  bool lost_ = false;
};

}  // namespace moiety
