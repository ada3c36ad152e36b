#include "launcher/media/raster.h"

#include <algorithm>
#include <array>
#include <csetjmp>
#include <cstdio>

// clang-format off: these need <cstdio>, and each other, in this order
#include <jpeglib.h>
#include <jerror.h>
// clang-format on

namespace moiety {
namespace {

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

int shrink_factor(int64_t width, int64_t height, int64_t enough_side) {
  int shrink = 1;
  for (const int factor : {2, 4, 8}) {
    // A remainder would become a whole pixel, and stretch the image.
    const bool divides = width % factor == 0 && height % factor == 0;
    if (divides && std::min(width, height) / factor >= enough_side) shrink = factor;
  }
  return shrink;
}

// The TurboJPEG calls show only a file's first warning, and a harmless one would hide the rest.
class JpegReader {
 public:
  JpegReader() {
    jpeg_.err = jpeg_std_error(&errors_);
    jpeg_.client_data = this;
    errors_.error_exit = on_error;
    errors_.emit_message = on_message;
    progress_.progress_monitor = on_progress;
  }
  ~JpegReader() { jpeg_destroy_decompress(&jpeg_); }
  JpegReader(const JpegReader&) = delete;
  JpegReader& operator=(const JpegReader&) = delete;

  Raster read(std::string_view file, const RasterLimits& limits) {
    guarded([&] {
      jpeg_create_decompress(&jpeg_);
      jpeg_.progress = &progress_;
      jpeg_mem_src(&jpeg_, unsigned_bytes(file), file.size());
      jpeg_save_markers(&jpeg_, JPEG_APP0 + 1, UINT16_MAX);
      jpeg_read_header(&jpeg_, TRUE);
      may_lack_end_ = jpeg_has_multiple_scans(&jpeg_) == FALSE && jpeg_.arith_code == FALSE;
    });
    limits.check(jpeg_.image_width, jpeg_.image_height);
    if (jpeg_.out_color_space == JCS_UNKNOWN) refuse("it is a JPEG file of unknown colours");
    jpeg_.scale_denom = shrink_factor(jpeg_.image_width, jpeg_.image_height, limits.enough_side);
    guarded([&] { jpeg_start_decompress(&jpeg_); });
    Raster raster;
    raster.width = jpeg_.output_width;
    raster.height = jpeg_.output_height;
    raster.channels = jpeg_.output_components;
    raster.orientation = orientation();
    raster.bytes.resize(raster.height * raster.row_bytes());
    guarded([&] {
      while (jpeg_.output_scanline < jpeg_.output_height) {
        JSAMPROW row = &raster.bytes[jpeg_.output_scanline * raster.row_bytes()];
        jpeg_read_scanlines(&jpeg_, &row, 1);
      }
    });
    if (jpeg_.out_color_space == JCS_CMYK) turn_inks_into_light(raster);
    return raster;
  }

 private:
  // Each scan passes over the whole image, so a small file could take hours.
  static constexpr int kMostScans = 500;

  int orientation() const {
    for (auto* marker = jpeg_.marker_list; marker != nullptr; marker = marker->next) {
      const std::string_view block(reinterpret_cast<char*>(marker->data), marker->data_length);
      if (block.starts_with(kExifMagic)) return exif_orientation(block);
    }
    return 1;
  }

  // An error jumps out of `calls`, so they must own nothing.
  void guarded(const auto& calls) {
    if (setjmp(escape_) != 0) {
      if (errors_.msg_code == JERR_OUT_OF_MEMORY) throw std::bad_alloc();
      refuse("it is a damaged JPEG file: ", cause_);
    }
    calls();
  }

  static JpegReader& of(j_common_ptr jpeg) { return *static_cast<JpegReader*>(jpeg->client_data); }

  [[noreturn]] void give_up(const char* cause) {
    cause_ = cause;
    std::longjmp(escape_, 1);
  }

  static void on_error(j_common_ptr jpeg) {
    std::array<char, JMSG_LENGTH_MAX> message{};
    jpeg->err->format_message(jpeg, message.data());
    of(jpeg).give_up(of(jpeg).has_ended_ ? "it is cut short" : message.data());
  }

  // After these warnings libjpeg would make up pixels.
  static void on_message(j_common_ptr jpeg, int /*level*/) {
    const int code = jpeg->err->msg_code;
    JpegReader& self = of(jpeg);
    self.has_ended_ = self.has_ended_ || code == JWRN_JPEG_EOF;
    if ((self.has_ended_ && !self.may_lack_end_) || code == JWRN_HIT_MARKER ||
        code == JWRN_HUFF_BAD_CODE || code == JWRN_ARITH_BAD_CODE || code == JWRN_MUST_RESYNC) {
      on_error(jpeg);
    }
  }

  static void on_progress(j_common_ptr jpeg) {
    if (of(jpeg).jpeg_.input_scan_number > kMostScans) of(jpeg).give_up("it has over 500 scans");
  }

  jpeg_decompress_struct jpeg_{};
  jpeg_error_mgr errors_{};
  jpeg_progress_mgr progress_{};
  std::jmp_buf escape_{};
  std::string cause_;
  bool has_ended_ = false;
  // Only one scan of Huffman codes draws a warning of its own wherever it is cut.
  bool may_lack_end_ = false;
};

}  // namespace

Raster decode_jpeg(std::string_view file, const RasterLimits& limits) {
  return JpegReader().read(file, limits);
}

}  // namespace moiety
