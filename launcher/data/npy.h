#pragma once

#include "launcher/data/token_source.h"
#include "runtime/io/file.h"

namespace moiety {

inline constexpr std::string_view kNpyMagic = "\x93NUMPY";

// A one-dimensional NumPy array of any integer type.
std::unique_ptr<TokenSource> open_npy(std::unique_ptr<MappedFile> file);

}  // namespace moiety
