#pragma once

#include "runtime/io/file.h"

namespace moiety {

// Replaces any file of that name, and returns once the contents are on disk.
inline void write_text_file(const std::filesystem::path& path, std::string_view contents) {
  std::filesystem::remove(path);
  OutputFile file(path, OutputFile::Mode::kCreateNew);
  file.append(contents);
  file.sync();
}

}  // namespace moiety
