// What a checkpoint's files hold, and reading them. Whatever is read is checked first.
#pragma once

#include <array>
#include <filesystem>

#include "launcher/checkpoint/manifest_file.h"
#include "launcher/job/local_model.h"
#include "parallel/sharding/sharded_optimizer.h"
#include "runtime/io/safetensors.h"

namespace moiety {

inline constexpr std::array kSavedParts{StatePart::kWeights, StatePart::kMeans,
                                        StatePart::kVariances};

const char* file_name_of(StatePart part);

// The tensors of the whole model, whichever of them this rank holds.
StoredTensors stored_tensors_of(const LocalModel& model, StatePart part);

// Where a slice lies in a file with these tensors.
Range bytes_of_slice(const StoredTensors& tensors, const Slice& slice);

// These throw DamagedCheckpoint, refuse another architecture, and do not communicate.
void load_slices(const std::filesystem::path& folder, const checkpoint::Manifest& manifest,
                 StatePart part, const std::vector<Slice>& slices);
// Fills the model's values.
void load_weights(const std::filesystem::path& folder, const LocalModel& model);
// For a reader that opens model.safetensors itself.
void check_weights(const std::filesystem::path& folder);
// Reads back one of `shares` parts of all the files.
void check_share_of_files(const std::filesystem::path& folder, const checkpoint::Manifest& manifest,
                          int share, int shares);

}  // namespace moiety
