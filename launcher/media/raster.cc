#include "launcher/media/raster.h"

#include <libexif/exif-data.h>
#include <png.h>
#include <turbojpeg.h>

#include <algorithm>
#include <cstring>
#include <memory>

#include "launcher/media/pnm.h"

namespace moiety {
namespace {

const unsigned char* unsigned_bytes(std::string_view bytes) {
  return reinterpret_cast<const unsigned char*>(bytes.data());
}

// `bytes` are a JPEG file, or "Exif", two zeros and a block of tags.
int exif_orientation(std::string_view bytes) {
  const std::unique_ptr<ExifData, decltype(&exif_data_unref)> tags(
      exif_data_new_from_data(unsigned_bytes(bytes), static_cast<unsigned>(bytes.size())),
      exif_data_unref);
  const ExifEntry* entry =
      tags ? exif_content_get_entry(tags->ifd[EXIF_IFD_0], EXIF_TAG_ORIENTATION) : nullptr;
  if (entry == nullptr || entry->format != EXIF_FORMAT_SHORT || entry->size < 2) return 1;
  const int value = exif_get_short(entry->data, exif_data_get_byte_order(tags.get()));
  return value >= 1 && value <= 8 ? value : 1;
}

// JPEG stores inks inverted, so 255 is none.
void turn_inks_into_light(Raster& raster) {
  const int64_t pixels = raster.width * raster.height;
  for (int64_t pixel = 0; pixel < pixels; ++pixel) {
    const int black = raster.bytes[4 * pixel + 3];
    for (int64_t ink = 0; ink < 3; ++ink) {
      raster.bytes[3 * pixel + ink] =
          static_cast<uint8_t>((raster.bytes[4 * pixel + ink] * black + 127) / 255);
    }
  }
  raster.channels = 3;
  raster.bytes.resize(3 * pixels);
}

Raster decode_jpeg(std::string_view file, const RasterLimits& limits) {
  const std::unique_ptr<void, decltype(&tjDestroy)> decoder(tjInitDecompress(), tjDestroy);
  if (!decoder) fail("cannot start the JPEG decoder");
  // Some cameras write odd headers, which draw warnings but lose no pixels.
  const auto check = [&](int status) {
    if (status == 0) return;
    const bool fatal = tjGetErrorCode(decoder.get()) == TJERR_FATAL;
    const std::string_view message = tjGetErrorStr2(decoder.get());
    if (fatal || message.starts_with("Corrupt") || message.starts_with("Premature") ||
        message.starts_with("Progressive")) {
      refuse("it is a damaged JPEG file: ", message);
    }
  };
  int width = 0;
  int height = 0;
  int subsampling = 0;
  int space = TJCS_YCbCr;
  // Unusual chroma sampling fails here after the size is known, though such files decode.
  const int status = tjDecompressHeader3(decoder.get(), unsigned_bytes(file), file.size(), &width,
                                         &height, &subsampling, &space);
  if (width == 0) check(status);
  limits.check(width, height);
  int shrink = 1;
  for (const int factor : {2, 4, 8}) {
    // A remainder would become a whole pixel, and stretch the image.
    const bool divides = width % factor == 0 && height % factor == 0;
    if (divides && std::min(width, height) / factor >= limits.enough_side) shrink = factor;
  }

  const bool inks = space == TJCS_CMYK || space == TJCS_YCCK;
  Raster raster;
  raster.width = width / shrink;
  raster.height = height / shrink;
  raster.channels = inks ? 4 : space == TJCS_GRAY ? 1 : 3;
  raster.bytes.resize(raster.height * raster.row_bytes());
  const TJPF format = inks ? TJPF_CMYK : space == TJCS_GRAY ? TJPF_GRAY : TJPF_RGB;
  check(tjDecompress2(decoder.get(), unsigned_bytes(file), file.size(), raster.bytes.data(),
                      static_cast<int>(raster.width), 0, static_cast<int>(raster.height), format,
                      TJFLAG_ACCURATEDCT | TJFLAG_LIMITSCANS));
  if (inks) turn_inks_into_light(raster);
  raster.orientation = exif_orientation(file);
  return raster;
}

// libpng's simplified calls would apply a file's gamma, which other training tools ignore.
class PngReader {
 public:
  explicit PngReader(std::string_view file)
      : rest_(file),
        png_(png_create_read_struct(PNG_LIBPNG_VER_STRING, this, on_error,
                                    [](png_structp, png_const_charp) {})),
        info_(png_create_info_struct(png_)) {
    if (info_ == nullptr) fail("cannot start the PNG decoder");
    png_set_read_fn(png_, this, on_read);
  }
  ~PngReader() { png_destroy_read_struct(&png_, &info_, nullptr); }
  PngReader(const PngReader&) = delete;
  PngReader& operator=(const PngReader&) = delete;

  Raster read(const RasterLimits& limits) {
    Raster raster;
    guarded([&] {
      png_read_info(png_, info_);
      png_set_expand(png_);
      png_set_interlace_handling(png_);
      png_read_update_info(png_, info_);
    });
    raster.width = png_get_image_width(png_, info_);
    raster.height = png_get_image_height(png_, info_);
    limits.check(raster.width, raster.height);
    raster.channels = png_get_channels(png_, info_);
    raster.maximum = png_get_bit_depth(png_, info_) == 16 ? 65535 : 255;
    raster.bytes.resize(raster.height * raster.row_bytes());
    std::vector<png_bytep> rows(raster.height);
    for (int64_t y = 0; y < raster.height; ++y) rows[y] = &raster.bytes[y * raster.row_bytes()];
    guarded([&] {
      png_read_image(png_, rows.data());
      png_read_end(png_, info_);
    });
    png_uint_32 size = 0;
    if (png_bytep tags = nullptr; png_get_eXIf_1(png_, info_, &size, &tags) != 0) {
      raster.orientation =
          exif_orientation(std::string("Exif\0\0", 6) + std::string(tags, tags + size));
    }
    return raster;
  }

 private:
  // An error jumps out of `calls`, so they must own nothing.
  void guarded(const auto& calls) {
    if (setjmp(png_jmpbuf(png_)) != 0) refuse("it is a damaged PNG file: ", error_);
    calls();
  }

  static void on_error(png_structp png, png_const_charp message) {
    static_cast<PngReader*>(png_get_error_ptr(png))->error_ = message;
    png_longjmp(png, 1);
  }

  static void on_read(png_structp png, png_bytep target, size_t size) {
    std::string_view& rest = static_cast<PngReader*>(png_get_io_ptr(png))->rest_;
    if (size > rest.size()) png_error(png, "it is cut short");
    memcpy(target, rest.data(), size);
    rest.remove_prefix(size);
  }

  std::string_view rest_;
  std::string error_;
  png_structp png_;
  png_infop info_;
};

}  // namespace

Raster decode_image(std::string_view file, const RasterLimits& limits) {
  if (file.starts_with("\xff\xd8")) return decode_jpeg(file, limits);
  if (file.starts_with("\x89PNG")) return PngReader(file).read(limits);
  if (is_pnm(file)) return decode_pnm(file, limits);
  refuse("it is not a JPEG, PNG, PGM or PPM image");
}

}  // namespace moiety
