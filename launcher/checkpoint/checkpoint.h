#pragma once

#include <filesystem>

#include "launcher/checkpoint/manifest.pb.h"
#include "launcher/job/local_model.h"
#include "parallel/sharded_optimizer.h"

namespace moiety {

// Each rank writes what it owns into files whose contents do not depend on the layout. The folder
// appears only once it is complete. All ranks call this together.
void save_checkpoint(const std::filesystem::path& folder, checkpoint::Manifest manifest,
                     const LocalModel& model, const ShardedOptimizer& optimizer);

checkpoint::Manifest read_manifest(const std::filesystem::path& folder);

// Fills the model's values. Refuses a checkpoint of another architecture.
void load_weights(const std::filesystem::path& folder, const LocalModel& model);

}  // namespace moiety
