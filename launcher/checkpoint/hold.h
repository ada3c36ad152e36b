// A reader's shared lock on a checkpoint's manifest keeps the job that wrote it from pruning it.
// Open files would not do: over NFS they go stale when another host removes them.
#pragma once

#include <filesystem>
#include <optional>

#include "runtime/io/descriptor.h"

namespace moiety {

class CheckpointHold {
 public:
  // `source` is a checkpoint's folder, a run's folder for its newest, or a run's file "best".
  // Anything else is refused.
  explicit CheckpointHold(const std::filesystem::path& source);

  const std::filesystem::path& checkpoint() const { return checkpoint_; }

 private:
  std::filesystem::path checkpoint_;
  std::optional<Descriptor> manifest_;
};

// Gives a checkpoint the name of a partial one, which is soon removed, unless a reader holds it.
void retire_unless_held(const std::filesystem::path& checkpoint);

}  // namespace moiety
