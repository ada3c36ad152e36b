// What the parts of a tower share.
#pragma once

#include "model/config/media_shape.h"
#include "model/nn/cost.h"
#include "model/nn/pass.h"

namespace moiety {

using MediaItems = std::vector<const MediaItem*>;

// Rows for some items. They are packed, so there is no padding to attend to.
struct Features {
  Var values;
  std::vector<Range> items;
};

// Ranges of these sizes, end to end.
inline std::vector<Range> laid_out(const std::vector<int64_t>& sizes) {
  std::vector<Range> ranges;
  Range last;
  for (const int64_t size : sizes) ranges.push_back(last = {last.end, last.end + size});
  return ranges;
}

// For blocks inside `outer`, in which each item's rows see each other.
inline Pass pass_over_items(const Pass& outer, const std::vector<Range>& items) {
  Pass pass{.store = outer.store, .experts = outer.experts, .hooks = outer.hooks};
  for (const Range rows : items) pass.spans.push_back({rows, rows});
  return pass;
}

// The same for their cost, if each item is `length` rows long.
inline Workload work_on_items(Workload work, const MediaShape& shape, const char* part,
                              int64_t length) {
  work.part = concat(name_of(shape.modality()), " ", part);
  work.items_in_sequence = shape.is_image() ? work.items.images : work.items.clips;
  work.length = length;
  work.packed = true;
  work.in_flight = 0;
  return work;
}

}  // namespace moiety
