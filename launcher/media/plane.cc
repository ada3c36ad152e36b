#include "launcher/media/plane.h"

#include <zimg.h>

#include <memory>
#include <numeric>

#include "runtime/base/error.h"

namespace moiety {
namespace {

zimg_image_format format_of(const Plane& plane) {
  zimg_image_format format;
  zimg_image_format_default(&format, ZIMG_API_VERSION);
  format.width = static_cast<unsigned>(plane.width());
  format.height = static_cast<unsigned>(plane.height());
  format.pixel_type = ZIMG_PIXEL_FLOAT;
  return format;
}

void check_resizing(bool worked) {
  if (worked) return;
  std::array<char, 256> message{};
  zimg_get_last_error(message.data(), message.size());
  refuse("it cannot be resized: ", message.data());
}

}  // namespace

float Plane::mean() const {
  double sum = 0;
  for (int64_t y = 0; y < height_; ++y) sum = std::accumulate(row(y).begin(), row(y).end(), sum);
  return static_cast<float>(sum / static_cast<double>(width_ * height_));
}

Plane Plane::resized(const Region& region, int64_t width, int64_t height, Filter filter) const {
  Plane result(width, height);
  zimg_image_format from = format_of(*this);
  from.active_region = {region.left, region.top, region.width, region.height};
  const zimg_image_format to = format_of(result);
  zimg_graph_builder_params settings;
  zimg_graph_builder_params_default(&settings, ZIMG_API_VERSION);
  settings.resample_filter = ZIMG_RESIZE_BILINEAR;
  if (filter == Filter::kLanczos) settings.resample_filter = ZIMG_RESIZE_LANCZOS;
  if (filter == Filter::kNearest) settings.resample_filter = ZIMG_RESIZE_POINT;
  if (filter == Filter::kBicubic) {
    settings.resample_filter = ZIMG_RESIZE_BICUBIC;
    settings.filter_param_a = 0;  // Catmull-Rom
    settings.filter_param_b = 0.5;
  }
  const std::unique_ptr<zimg_filter_graph, decltype(&zimg_filter_graph_free)> graph(
      zimg_filter_graph_build(&from, &to, &settings), zimg_filter_graph_free);
  size_t scratch_bytes = 0;
  check_resizing(graph &&
                 zimg_filter_graph_get_tmp_size(graph.get(), &scratch_bytes) == ZIMG_ERROR_SUCCESS);
  std::vector<Block> scratch(scratch_bytes / sizeof(Block) + 1);
  const zimg_image_buffer_const source{ZIMG_API_VERSION,
                                       {{blocks_.data(), stride_bytes(), ZIMG_BUFFER_MAX}}};
  const zimg_image_buffer target{ZIMG_API_VERSION,
                                 {{result.blocks_.data(), result.stride_bytes(), ZIMG_BUFFER_MAX}}};
  check_resizing(zimg_filter_graph_process(graph.get(), &source, &target, scratch.data(), nullptr,
                                           nullptr, nullptr, nullptr) == ZIMG_ERROR_SUCCESS);
  return result;
}

}  // namespace moiety
