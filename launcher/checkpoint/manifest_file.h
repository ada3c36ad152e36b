#pragma once

#include <filesystem>

#include "launcher/config/manifest.pb.h"

namespace moiety {

inline constexpr const char* kManifestFile = "manifest.txtpb";

// Adds the version and a checksum, and syncs the file.
void write_manifest(const std::filesystem::path& folder, checkpoint::Manifest manifest);

// Throws DamagedCheckpoint, or refuses a sound manifest of a later version.
checkpoint::Manifest read_manifest(const std::filesystem::path& folder);

}  // namespace moiety
