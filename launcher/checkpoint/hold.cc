#include "launcher/checkpoint/hold.h"

#include <fcntl.h>

#include "absl/strings/ascii.h"
#include "launcher/checkpoint/manifest_file.h"
#include "launcher/config/run_folder.h"
#include "runtime/base/error.h"
#include "runtime/io/file.h"

namespace moiety {
namespace {

namespace fs = std::filesystem;

fs::path checkpoint_meant_by(const fs::path& source) {
  const RunFolder parent(source.parent_path());
  if (source == parent.best() && fs::exists(parent.config()) && !fs::is_directory(source)) {
    if (!fs::exists(source)) refuse(source.string(), " is not there: no evaluated step is saved");
    return parent.path() / std::string(absl::StripAsciiWhitespace(read_small_file(source)));
  }
  if (!fs::is_directory(source)) refuse(source.string(), " is not a folder");
  const bool is_checkpoint =
      fs::exists(source / kManifestFile) || source.filename().string().starts_with("step-");
  const RunFolder run(source);
  return is_checkpoint && !fs::exists(run.config()) ? source : run.newest_checkpoint();
}

// False only if another process's lock is in the way: without locks, a job must still prune.
bool lock_whole_file(const Descriptor& file, int command, short type) {
  const struct flock whole{type, SEEK_SET, 0, 0, 0};
  return fcntl(file.number(), command, &whole) == 0 || (errno != EAGAIN && errno != EACCES);
}

}  // namespace

CheckpointHold::CheckpointHold(const fs::path& source) {
  // A checkpoint that is pruned before it is locked means another try. If the same one is missing
  // twice, or is damaged, its reader reports that.
  for (fs::path missed; (checkpoint_ = checkpoint_meant_by(source)) != missed;) {
    manifest_.emplace(open((checkpoint_ / kManifestFile).c_str(), O_RDONLY | O_CLOEXEC));
    lock_whole_file(*manifest_, F_OFD_SETLKW, F_RDLCK);
    if (fs::exists(checkpoint_)) return;
    manifest_.reset();
    missed = checkpoint_;
  }
}

void retire_unless_held(const fs::path& checkpoint) {
  const Descriptor manifest(open((checkpoint / kManifestFile).c_str(), O_WRONLY | O_CLOEXEC));
  if (!lock_whole_file(manifest, F_OFD_SETLK, F_WRLCK)) return;
  fs::rename(checkpoint,
             checkpoint.parent_path() / ("partial-old-" + checkpoint.filename().string()));
}

}  // namespace moiety
