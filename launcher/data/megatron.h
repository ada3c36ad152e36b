#pragma once

#include "launcher/data/token_array.h"

namespace moiety {

inline constexpr std::string_view kMegatronMagic{"MMIDIDX\0\0", 9};

// A .bin file of ids, and the .idx file that gives their type and documents. Opening it reads a
// bounded part of the index.
std::unique_ptr<TokenArray> open_megatron(const DataFile& ids, const DataFile& index);

}  // namespace moiety
