#pragma once

#include <functional>

#include "launcher/data/data_file.h"

namespace moiety {

struct TarMember {
  int64_t place = 0;  // of its header
  std::string name;
  std::string_view bytes;  // within the archive's
};

bool is_tar(std::string_view bytes);

// Visits the files from the header at `place`, until `visit` returns false. It skips folders.
void each_tar_member(const DataFile& file, int64_t place,
                     const std::function<bool(TarMember&)>& visit);

}  // namespace moiety
