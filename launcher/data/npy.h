#pragma once

#include "launcher/data/token_array.h"

namespace moiety {

inline constexpr std::string_view kNpyMagic = "\x93NUMPY";

// A one-dimensional NumPy array of any integer type.
std::unique_ptr<TokenArray> open_npy(const DataFile& file);

}  // namespace moiety
