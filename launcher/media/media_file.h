#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "model/batch.h"

namespace moiety {

// An image or a clip that is still to be read.
struct MediaFile {
  Modality modality = Modality::kImage;
  std::string name;                                      // a path, unless it is in an archive
  std::optional<std::string_view> bytes = std::nullopt;  // if it is; they stay where they are
};

}  // namespace moiety
