// PGM and PPM images, with binary or decimal samples.
#pragma once

#include "launcher/media/raster.h"

namespace moiety {

bool is_pnm(std::string_view file);
Raster decode_pnm(std::string_view file, const RasterLimits& limits);

}  // namespace moiety
