// Image files, decoded but otherwise as they are stored.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "runtime/base/error.h"

namespace moiety {

struct Raster {
  int64_t width = 0;
  int64_t height = 0;
  int channels = 0;       // grey, grey and alpha, RGB, or RGB and alpha
  int32_t maximum = 255;  // above 255, a sample is two bytes with the high one first
  std::vector<uint8_t> bytes;
  int orientation = 1;  // as EXIF numbers them

  int64_t sample_bytes() const { return maximum > 255 ? 2 : 1; }
  int64_t row_bytes() const { return width * channels * sample_bytes(); }
  int32_t sample(int64_t index) const {
    return maximum > 255 ? bytes[2 * index] * 256 + bytes[2 * index + 1] : bytes[index];
  }
};

struct RasterLimits {
  double megapixels = 0;
  int64_t enough_side = INT32_MAX;  // a decoder may shrink the shorter side as far as this

  void check(int64_t width, int64_t height) const {
    if (width < 1 || height < 1) refuse("it has no pixels");
    if (static_cast<double>(width) * static_cast<double>(height) <= megapixels * 1e6) return;
    refuse("it has ", width, " by ", height,
           " pixels, more than data.media.max_megapixels=", megapixels);
  }
};

inline const unsigned char* unsigned_bytes(std::string_view bytes) {
  return reinterpret_cast<const unsigned char*>(bytes.data());
}

inline constexpr std::string_view kExifMagic{"Exif\0\0", 6};
// From a block of tags, with or without kExifMagic before it.
int exif_orientation(std::string_view block);

// Picks the decoder by the first bytes. Errors call the file "it".
Raster decode_image(std::string_view file, const RasterLimits& limits);

// This passes over faults that lose no pixels, such as stray bytes or an unknown JFIF version.
Raster decode_jpeg(std::string_view file, const RasterLimits& limits);

// What follows the pixels may be missing or damaged.
Raster decode_png(std::string_view file, const RasterLimits& limits);

bool is_webp(std::string_view file);
// Of an animation, the first frame.
Raster decode_webp(std::string_view file, const RasterLimits& limits);

// PGM and PPM images, with binary or decimal samples.
bool is_pnm(std::string_view file);
Raster decode_pnm(std::string_view file, const RasterLimits& limits);

}  // namespace moiety
