// The windows of a convolution as rows, which makes it a matrix product. An item is a grid with a
// row for each point: pixels, or frames in a grid one wide.
#pragma once

#include "model/media/features.h"

namespace moiety {

struct Extent {
  int64_t height = 1, width = 1;

  int64_t points() const { return height * width; }
};
using Extents = std::vector<Extent>;

// Points outside the grid are zeros.
struct Window {
  Extent size, stride;
  Extent padding = {0, 0};

  Extent output(Extent input) const {
    return {divide_up(input.height, stride.height), divide_up(input.width, stride.width)};
  }
};

// One that takes each patch once.
Window patch_window(const MediaShape& shape);

// The windows of the items themselves, cut on the host.
Tensor input_windows(const ParameterStore& store, const MediaShape& shape, const MediaItems& items,
                     const Window& window);
Extents input_extents(const MediaShape& shape, const MediaItems& items);
int64_t input_channels(const MediaShape& shape);

// The windows of an earlier layer's output.
Var windows_of(Tape& tape, const Var& x, const Extents& extents, const Window& window);

}  // namespace moiety
