#pragma once

#include <bit>

#include "runtime/ops/attention/rope.h"

namespace moiety {

struct RopeSpec {
  int64_t size;  // of the rotated part of a head
  double theta;

  bool operator==(const RopeSpec&) const = default;
};

// The rotary embedding's cosines and sines. Layers with equal specs share one.
class Rope {
 public:
  explicit Rope(const RopeSpec& spec) : spec_(spec) {}

  const RopeSpec& spec() const { return spec_; }
  static int64_t rows_for(int64_t positions) {
    return static_cast<int64_t>(std::bit_ceil<uint64_t>(positions));
  }

  // fp32 [at least `positions`, size].
  const Tensor& table(Device& device, int64_t positions) const {
    if (table_.rows() < rows_for(positions))
      table_ = ops::rope_table(device, rows_for(positions),
                               ops::rope_frequencies(spec_.size, spec_.theta));
    return table_;
  }

 private:
  RopeSpec spec_;
  mutable Tensor table_;
};

}  // namespace moiety
