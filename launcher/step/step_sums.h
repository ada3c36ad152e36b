#pragma once

#include <span>

#include "parallel/comm/world.h"
#include "runtime/core/tensor.h"

namespace moiety {

// The fp64 sums of one step, in one buffer, so that they cross to the host and the other ranks
// once.
class StepSums {
 public:
  explicit StepSums(Device& device) : device_(device) {}

  Range reserve(int64_t size) {
    require(!on_device_.defined(), "a step's sums are reserved before any is used");
    values_.resize(values_.size() + size);
    return {std::ssize(values_) - size, std::ssize(values_)};
  }

  // For kernels to add to, until `download`.
  Tensor on_device(Range range) {
    if (!on_device_.defined())
      on_device_ = Tensor::zeros(device_, DType::kF64, {std::ssize(values_)});
    return on_device_.slice(range);
  }
  void download() { values_ = on_device({0, std::ssize(values_)}).to_host<double>(); }
  // This rank's own and then, after `all_reduce`, those of all ranks.
  std::span<double> operator[](Range range) {
    return std::span(values_).subspan(range.begin, range.size());
  }
  void all_reduce(const World& world) { world.sum(values_, "the sum of a step's losses"); }

 private:
  Device& device_;
  Tensor on_device_;
  std::vector<double> values_;
};

}  // namespace moiety
