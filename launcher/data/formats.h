// From a source's path to its open files.
#pragma once

#include <filesystem>
#include <variant>

#include "launcher/data/data.pb.h"
#include "launcher/data/json_rows.h"
#include "launcher/data/token_source.h"

namespace moiety {

// The files that a path, a pattern or a Megatron prefix names, in the order of their names. A
// Megatron pair counts once, as its .bin.
std::vector<std::filesystem::path> files_named_by(const std::string& path);

// A run of tokens, rows with prompts, or examples.
using OpenFile = std::variant<std::unique_ptr<TokenSource>, JsonRows, std::unique_ptr<RowFile>>;

// Picks the reader by the file's contents and name.
OpenFile open_data_file(const std::filesystem::path& path, const config::Source& settings,
                        const RowFields& fields = {});

}  // namespace moiety
