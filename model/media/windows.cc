#include "model/media/windows.h"

#include <algorithm>

#include "runtime/math/arithmetic.h"
#include "runtime/ops/row_mix.h"

namespace moiety {
namespace {

// Visits each line of each window: the zeros before it, its points of the grid, the zeros after it.
void each_line(Extent grid, const Window& window, const auto& visit) {
  const Extent out = window.output(grid);
  for (int64_t point = 0; point < out.points(); ++point) {
    const int64_t top = point / out.width * window.stride.height - window.padding.height;
    const int64_t left = point % out.width * window.stride.width - window.padding.width;
    const Range columns{larger(left, 0), smaller(left + window.size.width, grid.width)};
    for (int64_t y = top; y < top + window.size.height; ++y) {
      if (y < 0 || y >= grid.height) {
        visit(window.size.width, Range{}, 0);
        continue;
      }
      visit(columns.begin - left,
            Range{y * grid.width + columns.begin, y * grid.width + columns.end},
            left + window.size.width - columns.end);
    }
  }
}

}  // namespace

Window patch_window(const MediaShape& shape) {
  const config::Model& model = shape.model();
  const Extent patch = shape.is_image() ? Extent{model.image().patch(), model.image().patch()}
                                        : Extent{model.audio().patch(), 1};
  return {patch, patch};
}

int64_t input_channels(const MediaShape& shape) {
  return shape.is_image() ? shape.model().image().channels() : shape.model().audio().bins();
}

Extents input_extents(const MediaShape& shape, const MediaItems& items) {
  const int64_t size = shape.model().image().size();
  const config::Audio& audio = shape.model().audio();
  Extents extents;
  for (const MediaItem* item : items) {
    const int64_t frames = item->sounding_frames;
    require(shape.is_image() || (0 < frames && frames <= audio.max_frames()),
            "a clip's frames do not fit the model");
    extents.push_back(shape.is_image() ? Extent{size, size}
                                       : Extent{audio.pad() ? audio.max_frames() : frames, 1});
    require(std::ssize(*item->values) >= extents.back().points() * input_channels(shape),
            "an item has too few values for the model");
  }
  return extents;
}

Tensor input_windows(const ParameterStore& store, const MediaShape& shape, const MediaItems& items,
                     const Window& window) {
  const int64_t channels = input_channels(shape);
  const int64_t width = window.size.points() * channels;
  const Extents extents = input_extents(shape, items);
  int64_t rows = 0;
  for (const Extent extent : extents) rows += window.output(extent).points();
  std::vector<float> values(rows * width);
  float* next = values.data();
  for (size_t index = 0; index < items.size(); ++index) {
    const float* grid = items[index]->values->data();
    each_line(extents[index], window, [&](int64_t before, Range points, int64_t after) {
      next = std::copy_n(grid + points.begin * channels, points.size() * channels,
                         next + before * channels);
      next += after * channels;
    });
  }
  return ops::converted(Tensor::from_host(store.device(), values), store.precision())
      .reshaped({rows, width});
}

Var windows_of(Tape& tape, const Var& x, const Extents& extents, const Window& window) {
  ops::RowMix mix;
  int64_t first = 0;
  const auto add_zeros = [&](int64_t count) {
    for (int64_t zero = 0; zero < count; ++zero) mix.add_mean(Range{});
  };
  for (const Extent extent : extents) {
    each_line(extent, window, [&](int64_t before, Range points, int64_t after) {
      add_zeros(before);
      mix.add_copies({first + points.begin, first + points.end});
      add_zeros(after);
    });
    first += extent.points();
  }
  return ops::mix_rows(tape, x, std::move(mix), window.size.points());
}

}  // namespace moiety
