#include "launcher/data/token_array.h"

#include <algorithm>
#include <array>

#include "absl/strings/ascii.h"
#include "runtime/base/error.h"

namespace moiety {
namespace {

constexpr int64_t kFewestIdsToJudge = 64;
constexpr int64_t kMostIdsToJudge = 4096;

// Wide ids read as narrow ones mostly pass the vocabulary check, but every other one is a high
// half, which is next to nothing.
bool looks_wider(const TokenArray& array) {
  std::vector<int64_t> ids(smaller(array.size(), kMostIdsToJudge));
  array.fetch(0, ids);
  std::array<int64_t, 2> large{};
  for (size_t i = 0; i < ids.size(); ++i) large[i % 2] += ids[i] < 0 || ids[i] > 3 ? 1 : 0;
  return large[0] >= kFewestIdsToJudge / 4 && large[1] == 0;
}

bool looks_like_text(std::string_view bytes) {
  return std::ranges::all_of(bytes.substr(0, kMostIdsToJudge), [](char byte) {
    return absl::ascii_isprint(byte) || absl::ascii_isspace(byte) || byte < 0;
  });
}

}  // namespace

std::unique_ptr<TokenArray> open_headerless(const DataFile& file, IdType type) {
  if (file.bytes.size() % type.width != 0) {
    refuse(file.name, " is truncated or not of type ", type.name(), ": its ", file.bytes.size(),
           " bytes are not a multiple of ", type.width);
  }
  auto array = std::make_unique<TokenArray>(file, 0, type, file.bytes.size() / type.width);
  if (type.width < 8 && looks_wider(*array)) {
    refuse(file.name, " seems to hold ids wider than ", type.name(),
           ": every other one is next to 0. Check the source's type");
  }
  if (type.width > 1 && array->size() >= kFewestIdsToJudge && looks_like_text(file.bytes)) {
    refuse(file.name, " seems to be text, not ids of type ", type.name(),
           ". Leave the source's type unset");
  }
  return array;
}

}  // namespace moiety
