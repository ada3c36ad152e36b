#pragma once

#include <cstring>
#include <memory>
#include <string>
#include <string_view>

namespace moiety {

// A file's bytes, as the readers see them.
struct DataFile {
  std::string name;
  std::string_view bytes;
  std::shared_ptr<const void> owner = nullptr;  // keeps the bytes mapped

  // The little-endian value at an offset, which need not be aligned.
  template <class T>
  T value_at(int64_t offset) const {
    T value;
    memcpy(&value, bytes.data() + offset, sizeof(T));
    return value;
  }
};

}  // namespace moiety
