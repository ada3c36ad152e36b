// What the parts of a tower share in one pass.
#pragma once

#include <span>

#include "model/config/media_shape.h"
#include "model/nn/hooks.h"
#include "runtime/ops/linear.h"

namespace moiety {

using MediaItems = std::vector<const MediaItem*>;

// Rows for some items. They are packed, so there is no padding to attend to.
struct Features {
  Var values;
  std::vector<Range> items;
};

struct MediaPass {
  Tape& tape;
  const ParameterStore& store;
  bool recomputes = false;
  Observer* observer = nullptr;
  std::span<const uint64_t> row_keys = {};  // for dropout, by the batch's rows; empty if it is off
  mutable Tape idle = Tape(false);

  // For ops that have only these parameters behind them: if all are frozen, nothing is recorded.
  Tape& tape_after(Range parameters) const { return store.any_learns(parameters) ? tape : idle; }
};

// Ranges of these sizes, end to end.
inline std::vector<Range> laid_out(const std::vector<int64_t>& sizes) {
  std::vector<Range> ranges;
  Range last;
  for (const int64_t size : sizes) ranges.push_back(last = {last.end, last.end + size});
  return ranges;
}

}  // namespace moiety
