// The checkpoints that a run goes on from: its own, or the one that it branches from.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "launcher/config/manifest.pb.h"

namespace moiety {

// That of a checkpoint, or of the newest readable one of a run.
std::optional<checkpoint::Manifest> newest_manifest_in(const std::filesystem::path& folder);

// That of `output`, if the run has begun.
std::optional<checkpoint::Manifest> own_manifest(const config::Run& run);
// The same, or else that of the run to branch from.
std::optional<checkpoint::Manifest> earlier_manifest(const config::Run& run);
// The same, but a branch has one only if it takes the optimizer.
std::optional<checkpoint::Manifest> continued_manifest(const config::Run& run);

// Sets an unset `checkpoint.branch_optimizer`, on which `continued_manifest` depends.
void resolve_branch(config::Run& run, std::vector<std::string>& notices);

}  // namespace moiety
