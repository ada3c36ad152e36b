#pragma once

#include <algorithm>
#include <vector>

#include "runtime/base/portable.h"

namespace moiety {

// The layout of pieces that are laid end to end.
class Pieces {
 public:
  void add(int64_t length) { starts_.push_back(size() + length); }
  int64_t size() const { return starts_.back(); }

  // Calls visit(piece, its part of the range, how much of the range came before), in order.
  void each_part(Range range, const auto& visit) const {
    size_t piece = std::ranges::upper_bound(starts_, range.begin) - starts_.begin() - 1;
    for (int64_t next = range.begin; next < range.end; next = starts_[++piece]) {
      const int64_t end = smaller(range.end, starts_[piece + 1]);
      visit(piece, Range{next - starts_[piece], end - starts_[piece]}, next - range.begin);
    }
  }

 private:
  std::vector<int64_t> starts_{0};
};

}  // namespace moiety
