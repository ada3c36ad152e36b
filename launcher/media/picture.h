// From a decoded image to what a model reads.
#pragma once

#include "launcher/media/plane.h"
#include "launcher/media/raster.h"
#include "model/config/media.pb.h"

namespace moiety {

// A square plane for each channel, with values from 0 to 1.
using Picture = std::vector<Plane>;

// How bright red, green and blue look (ITU-R 601).
inline constexpr std::array kLuma{0.299F, 0.587F, 0.114F};

// Upright, on white, in the model's channels, and stretched or cropped to a square of this side.
Picture fit_picture(const Raster& raster, const config::Image& format, int64_t side);
// A region of the picture, at the model's size.
Picture crop_picture(const Picture& picture, const Region& region, const config::Image& format);
// [size, size, channels]
std::vector<float> normalized_pixels(const Picture& picture, const config::Image& format);

}  // namespace moiety
