// .npy files and llm.c shards, by their magic; anything else as ids with no header.
#include "launcher/data/headerless.cc"
#include "launcher/data/llmc.cc"
#include "launcher/data/npy.cc"
#include "launcher/data/token_array.cc"
#include "tests/fuzz/token_source.h"

void fuzz(std::string_view input) {
  using namespace moiety;
  if (input.empty()) return;
  const DataFile file{"input", input};
  if (input.starts_with(kNpyMagic)) {
    exercise(*open_npy(file));
  } else if (is_llmc_shard(file)) {
    exercise(*open_llmc_shard(file));
  } else {
    exercise(*open_headerless(file, {1 << (input[0] & 3), (input[0] & 4) != 0}));
  }
}
