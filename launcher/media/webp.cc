#include "launcher/media/raster.h"

#include <webp/demux.h>

#include <memory>

namespace moiety {
namespace {

[[noreturn]] void refuse_webp() { refuse("it is a WebP file that is damaged or cut short"); }

int webp_orientation(const WebPDemuxer* container) {
  WebPChunkIterator found{};
  if (WebPDemuxGetChunk(container, "EXIF", 1, &found) == 0) return 1;
  const std::string_view block(reinterpret_cast<const char*>(found.chunk.bytes), found.chunk.size);
  WebPDemuxReleaseChunkIterator(&found);
  return exif_orientation(block);
}

}  // namespace

bool is_webp(std::string_view file) {
  return file.starts_with("RIFF") && file.size() >= 12 && file.substr(8, 4) == "WEBP";
}

Raster decode_webp(std::string_view file, const RasterLimits& limits) {
  const WebPData data{unsigned_bytes(file), file.size()};
  int width = 0;
  int height = 0;
  if (WebPGetInfo(data.bytes, data.size, &width, &height) == 0) refuse_webp();
  limits.check(width, height);
  // The decoder of animations reads still images too, and gives RGBA.
  const std::unique_ptr<WebPAnimDecoder, decltype(&WebPAnimDecoderDelete)> decoder(
      WebPAnimDecoderNew(&data, nullptr), WebPAnimDecoderDelete);
  WebPAnimInfo info{};
  uint8_t* pixels = nullptr;
  int time = 0;
  if (!decoder || WebPAnimDecoderGetInfo(decoder.get(), &info) == 0 ||
      WebPAnimDecoderGetNext(decoder.get(), &pixels, &time) == 0) {
    refuse_webp();
  }
  Raster raster;
  raster.width = info.canvas_width;
  raster.height = info.canvas_height;
  raster.channels = 4;
  raster.bytes.assign(pixels, pixels + raster.height * raster.row_bytes());
  raster.orientation = webp_orientation(WebPAnimDecoderGetDemuxer(decoder.get()));
  return raster;
}

}  // namespace moiety
