#pragma once

#include <array>
#include <span>
#include <vector>

#include "runtime/base/portable.h"

namespace moiety {

// A rectangle in a plane, in pixels.
struct Region {
  double left, top, width, height;
};

enum class Filter : uint8_t { kBilinear, kBicubic, kLanczos, kNearest };

// One channel of an image, or a spectrogram. Its values start at 0.
class Plane {
 public:
  Plane(int64_t width, int64_t height)
      : width_(width), height_(height), blocks_(height * blocks_in_row()) {}

  int64_t width() const { return width_; }
  int64_t height() const { return height_; }
  int64_t bytes() const { return height_ * stride_bytes(); }
  Region whole() const { return {0, 0, static_cast<double>(width_), static_cast<double>(height_)}; }

  std::span<float> row(int64_t y) {
    return {reinterpret_cast<float*>(&blocks_[y * blocks_in_row()]), static_cast<size_t>(width_)};
  }
  std::span<const float> row(int64_t y) const { return const_cast<Plane*>(this)->row(y); }

  void each_value(const auto& visit) {
    for (int64_t y = 0; y < height_; ++y) {
      for (float& value : row(y)) visit(value);
    }
  }
  float mean() const;
  // Shrinking averages over all the pixels that it passes, as Pillow does.
  Plane resized(const Region& region, int64_t width, int64_t height, Filter filter) const;

 private:
  // zimg needs aligned rows.
  struct alignas(64) Block {
    std::array<float, 16> values;
  };

  int64_t blocks_in_row() const { return divide_up(width_, 16); }
  int64_t stride_bytes() const { return blocks_in_row() * int64_t{sizeof(Block)}; }

  int64_t width_;
  int64_t height_;
  std::vector<Block> blocks_;
};

}  // namespace moiety
