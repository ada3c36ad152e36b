#pragma once

#include <vector>

#include "runtime/core/tensor.h"

namespace moiety::ops {

// How the rows of a batch divide into sequences. Rows are packed, so there is no padding to mask.
struct Sequences {
  Sequences() = default;
  // Every length is positive. There may be none.
  Sequences(Device& device, const std::vector<int64_t>& lengths);

  int64_t count() const { return starts.size() - 1; }

  Tensor starts;       // int32 [count + 1]
  Tensor sequence_of;  // int32 [rows]
};

}  // namespace moiety::ops
