// The input is an index. Its last byte is not part of it, but the size of the .bin file.
#include "launcher/data/megatron.cc"

#include "launcher/data/token_array.cc"
#include "tests/fuzz/token_source.h"

void fuzz(std::string_view input) {
  if (input.empty()) return;
  const std::vector<char> index(input.begin(), input.end() - 1);
  const std::vector<char> ids(static_cast<uint8_t>(input.back()));
  exercise(*moiety::open_megatron({"input.bin", {ids.data(), ids.size()}},
                                  {"input.idx", {index.data(), index.size()}}));
}
