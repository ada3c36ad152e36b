#pragma once

#include <cstdint>
#include <string>

#include "runtime/io/descriptor.h"

namespace moiety {

// An open media file. One that is missing or forbidden is refused, and so its row may be skipped.
// Trouble that another rank or attempt might not meet, such as a failing disk, is a failure.
class DiskFile {
 public:
  explicit DiskFile(std::string path);

  int64_t size() const;
  // A copy, since a mapped file that shrank would kill the process.
  std::string read() const;

 private:
  [[noreturn]] void report_errno() const;

  std::string path_;
  Descriptor file_;
};

}  // namespace moiety
