#pragma once

#include <fcntl.h>
#include <unistd.h>

#include <filesystem>

#include "runtime/base/error.h"

namespace moiety {

// Gives a file or folder a path that stays right when it, or a folder above it, is renamed.
class OpenPath {
 public:
  explicit OpenPath(const std::filesystem::path& name)
      : descriptor_(open(name.c_str(), O_PATH | O_CLOEXEC)) {
    if (descriptor_ < 0) fail(name.string(), " has gone");
  }
  ~OpenPath() { close(descriptor_); }
  OpenPath(const OpenPath&) = delete;
  OpenPath& operator=(const OpenPath&) = delete;

  std::filesystem::path path() const { return concat("/proc/self/fd/", descriptor_); }

 private:
  int descriptor_;
};

}  // namespace moiety
