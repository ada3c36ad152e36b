#pragma once

#include "launcher/data/token_array.h"

namespace moiety {

bool is_llmc_shard(const DataFile& file);

// A shard of llm.c: 256 int32 of header (magic, version, token count), then the ids.
std::unique_ptr<TokenArray> open_llmc_shard(const DataFile& file);

}  // namespace moiety
