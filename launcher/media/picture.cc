#include "launcher/media/picture.h"

#include <algorithm>
#include <cmath>

namespace moiety {
namespace {

// Where the upright image's pixels are among the stored ones.
struct UprightView {
  explicit UprightView(const Raster& raster) : width(raster.width), height(raster.height) {
    down = raster.width;
    const int turn = (raster.orientation - 1) % 4;
    const bool transposed = raster.orientation > 4;
    if (transposed) {
      std::swap(width, height);
      std::swap(across, down);
    }
    if (turn == 1 || turn == 2) reverse(across, width);
    if (turn == 2 || turn == 3) reverse(down, height);
  }

  void reverse(int64_t& step, int64_t count) {
    first += step * (count - 1);
    step = -step;
  }

  int64_t width, height;
  int64_t first = 0, across = 1, down = 0;
};

// `channel` is -1 for grey.
Plane upright_plane(const Raster& raster, int channel) {
  const UprightView view(raster);
  const bool colored = raster.channels >= 3;
  const bool has_alpha = raster.channels % 2 == 0;
  const auto maximum = static_cast<float>(raster.maximum);
  Plane plane(view.width, view.height);
  for (int64_t y = 0; y < view.height; ++y) {
    int64_t pixel = view.first + y * view.down;
    for (float& value : plane.row(y)) {
      const auto level = [&](int index) {
        return static_cast<float>(raster.sample(pixel * raster.channels + index)) / maximum;
      };
      value = !colored       ? level(0)
              : channel >= 0 ? level(channel)
                             : kLuma[0] * level(0) + kLuma[1] * level(1) + kLuma[2] * level(2);
      if (has_alpha) {
        const float opacity = level(raster.channels - 1);
        value = value * opacity + (1 - opacity);
      }
      pixel += view.across;
    }
  }
  return plane;
}

// The part of the image that the model sees. It rounds as transformers does, which scales the whole
// image and then crops.
Region kept_region(const Plane& plane, const config::Image& format, int64_t side) {
  const int64_t uncut = std::lround(static_cast<double>(side) / format.central_share());
  const bool stretches = format.resize() == config::Image::STRETCH;
  if (stretches && uncut == side) return plane.whole();
  const int64_t shorter = smaller(plane.width(), plane.height());
  const auto middle_of = [&](int64_t length) {
    const int64_t scaled = stretches ? uncut : uncut * length / shorter;
    const int64_t margin = (scaled - side) / 2;
    const double pixel = static_cast<double>(length) / static_cast<double>(scaled);
    return std::pair{static_cast<double>(margin) * pixel, static_cast<double>(side) * pixel};
  };
  const auto [left, width] = middle_of(plane.width());
  const auto [top, height] = middle_of(plane.height());
  return {left, top, width, height};
}

Filter filter_of(const config::Image& format) {
  constexpr std::array kByNumber{Filter::kBilinear, Filter::kBicubic, Filter::kLanczos,
                                 Filter::kNearest};
  if (format.has_filter()) return kByNumber.at(format.filter());
  return format.resize() == config::Image::CROP ? Filter::kBicubic : Filter::kBilinear;
}

Plane square_of(const Plane& plane, const Region& region, const config::Image& format,
                int64_t side) {
  Plane square = plane.resized(region, side, side, filter_of(format));
  square.each_value([](float& value) { value = std::clamp(value, 0.0F, 1.0F); });
  return square;
}

}  // namespace

Picture fit_picture(const Raster& raster, const config::Image& format, int64_t side) {
  Picture picture;
  for (int channel = 0; channel < format.channels(); ++channel) {
    const Plane plane = upright_plane(raster, format.channels() == 1 ? -1 : channel);
    picture.push_back(square_of(plane, kept_region(plane, format, side), format, side));
  }
  return picture;
}

Picture crop_picture(const Picture& picture, const Region& region, const config::Image& format) {
  Picture result;
  for (const Plane& plane : picture) {
    result.push_back(square_of(plane, region, format, format.size()));
  }
  return result;
}

std::vector<float> normalized_pixels(const Picture& picture, const config::Image& format) {
  const int64_t side = format.size();
  std::vector<float> values(side * side * format.channels());
  for (int channel = 0; channel < format.channels(); ++channel) {
    const auto mean = static_cast<float>(format.mean(channel));
    const auto deviation = static_cast<float>(format.deviation(channel));
    int64_t index = channel;
    for (int64_t y = 0; y < side; ++y) {
      for (const float value : picture[channel].row(y)) {
        values[index] = (value - mean) / deviation;
        index += format.channels();
      }
    }
  }
  return values;
}

}  // namespace moiety
