// The files that travel with a model's weights: its tokenizer, chat template and sampling defaults.
#pragma once

#include <filesystem>

#include "model/config/architecture.pb.h"

namespace moiety {

// Copies whichever of these files `from` has. `to` is made if there are any.
void copy_tokenizer_files(const std::filesystem::path& from, const std::filesystem::path& to);

// Where a run keeps its copy, so that it outlives the folder that it started from.
std::filesystem::path kept_tokenizer(const std::filesystem::path& run_folder);
void keep_tokenizer(const config::Model& model, const std::filesystem::path& run_folder);

// A tokenizer.json for text as bytes, which lets other programs prompt such a model.
void write_byte_tokenizer(const std::filesystem::path& folder);
bool has_byte_tokenizer(const std::filesystem::path& folder);

}  // namespace moiety
