#include "launcher/media/raster.h"

#include <png.h>

#include <cstring>

namespace moiety {
namespace {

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
    guarded([&] { png_read_image(png_, rows.data()); });
    read_trailing_chunks();
    png_uint_32 size = 0;
    if (png_bytep tags = nullptr; png_get_eXIf_1(png_, info_, &size, &tags) != 0) {
      raster.orientation = exif_orientation({reinterpret_cast<const char*>(tags), size});
    }
    return raster;
  }

 private:
  // An error jumps out of `calls`, so they must own nothing.
  void guarded(const auto& calls) {
    if (setjmp(png_jmpbuf(png_)) != 0) refuse("it is a damaged PNG file: ", error_);
    calls();
  }

  // The pixels are whole by now, so an error here loses at most the orientation.
  void read_trailing_chunks() {
    if (setjmp(png_jmpbuf(png_)) == 0) png_read_end(png_, info_);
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

Raster decode_png(std::string_view file, const RasterLimits& limits) {
  return PngReader(file).read(limits);
}

}  // namespace moiety
