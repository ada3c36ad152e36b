#pragma once

#include "launcher/data/token_array.h"

namespace moiety {

// Nothing but ids. Refuses a file whose start shows that it has some other type.
std::unique_ptr<TokenArray> open_headerless(const DataFile& file, IdType type);

}  // namespace moiety
