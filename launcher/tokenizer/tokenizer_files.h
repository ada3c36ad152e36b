// The files that travel with a model's weights: its tokenizer, chat template and sampling defaults.
#pragma once

#include <filesystem>
#include <vector>

#include "model/config/architecture.pb.h"

namespace moiety {

inline constexpr const char* kGenerationSettings = "generation_config.json";

// Copies whichever of these files `from` has. `to` is made if there are any.
void copy_tokenizer_files(const std::filesystem::path& from, const std::filesystem::path& to);

// Those that decide the ids. A run's copy has the same ones, less any byte order marks.
std::vector<std::filesystem::path> tokenizer_files_in(const std::filesystem::path& folder);

// Where a run keeps its copy, so that it outlives the folder that it started from.
std::filesystem::path kept_tokenizer(const std::filesystem::path& run_folder);
void keep_tokenizer(const config::Model& model, const std::filesystem::path& run_folder);

// A tokenizer.json for text as bytes, which lets other programs prompt such a model.
// `with_image` gives the byte that UTF-8 never has to "<image>".
void write_byte_tokenizer(const std::filesystem::path& folder, bool with_image = false);
inline constexpr int32_t kImageByte = 0xff;
bool has_byte_tokenizer(const std::filesystem::path& folder);

}  // namespace moiety
