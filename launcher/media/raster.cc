#include "launcher/media/raster.h"

#include <libexif/exif-data.h>

#include <memory>

namespace moiety {

int exif_orientation(std::string_view block) {
  const std::string bytes = concat(block.starts_with(kExifMagic) ? "" : kExifMagic, block);
  const std::unique_ptr<ExifData, decltype(&exif_data_unref)> tags(
      exif_data_new_from_data(unsigned_bytes(bytes), static_cast<unsigned>(bytes.size())),
      exif_data_unref);
  const ExifEntry* entry =
      tags ? exif_content_get_entry(tags->ifd[EXIF_IFD_0], EXIF_TAG_ORIENTATION) : nullptr;
  if (entry == nullptr || entry->format != EXIF_FORMAT_SHORT || entry->size < 2) return 1;
  const int value = exif_get_short(entry->data, exif_data_get_byte_order(tags.get()));
  return value >= 1 && value <= 8 ? value : 1;
}

Raster decode_image(std::string_view file, const RasterLimits& limits) {
  if (file.starts_with("\xff\xd8")) return decode_jpeg(file, limits);
  if (file.starts_with("\x89PNG")) return decode_png(file, limits);
  if (is_webp(file)) return decode_webp(file, limits);
  if (is_pnm(file)) return decode_pnm(file, limits);
  refuse("it is not a JPEG, PNG, WebP, PGM or PPM image");
}

}  // namespace moiety
