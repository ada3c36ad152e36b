#include "launcher/data/token_array.h"

#include "runtime/base/error.h"

namespace moiety {

std::string IdType::name() const {
  return concat(big_endian ? "big-endian " : "", is_signed ? "INT" : "UINT", 8 * width);
}

TokenArray::TokenArray(DataFile file, int64_t header_bytes, IdType type, int64_t count)
    : TokenSource(file.name),
      file_(std::move(file)),
      ids_(file_.bytes.substr(header_bytes)),
      type_(type),
      size_(count) {
  const int64_t held = std::ssize(ids_) / type.width;
  if (count <= 0) refuse(name(), " is empty: it declares ", count, " tokens");
  if (held < count) refuse(name(), " is truncated: it holds ", held, " of its ", count, " tokens");
  if (const int64_t extra = std::ssize(ids_) - count * type.width; extra > 0) {
    refuse(name(), " has ", extra, " bytes more than its ", count, " tokens of type ", type.name());
  }
}

void TokenArray::fetch(int64_t first, std::span<int64_t> ids) const {
  const int unused = 64 - 8 * type_.width;
  const char* next = ids_.data() + first * type_.width;
  file_.reading([&] {
    for (int64_t& id : ids) {
      uint64_t bits = 0;
      memcpy(&bits, next, type_.width);
      next += type_.width;
      bits = type_.big_endian ? __builtin_bswap64(bits) : bits << unused;
      id = type_.is_signed ? static_cast<int64_t>(bits) >> unused
                           : static_cast<int64_t>(bits >> unused);
    }
  });
}

}  // namespace moiety
