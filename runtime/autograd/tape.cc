#include "runtime/autograd/tape.h"

#include <utility>

#include "runtime/ops/arithmetic.h"

namespace moiety {

void Gradient::add(Tensor contribution) {
  require(contribution.dtype() == dtype_ && contribution.shape() == shape_,
          "a gradient's type or shape differs from its value's");
  if (!sum_.defined()) {
    sum_ = std::move(contribution);
    return;
  }
  // A residual add gives one tensor to two gradients, and neither may change it for the other.
  Tensor total = sum_.has_one_owner() ? sum_ : sum_.like();
  ops::add_into(total, sum_, contribution);
  sum_ = std::move(total);
}

Tensor Gradient::take() {
  return sum_.defined() ? std::exchange(sum_, {}) : Tensor::zeros(device_, dtype_, shape_);
}

Tensor Gradient::take_to_overwrite() {
  Tensor taken = take();
  if (taken.has_one_owner()) return taken;
  Tensor copy = taken.like();
  device_.compute().copy(copy.raw(), taken.raw(), taken.bytes());
  return copy;
}

const Tensor& Gradient::rows_to_fill() {
  if (!sum_.defined()) sum_ = Tensor(device_, dtype_, shape_);
  return sum_;
}

void Tape::use(const Parameter& parameter) {
  // The first use going forward is the last going backward.
  if (!recording_ || !used_.insert(&parameter).second) return;
  record([this, &parameter] {
    if (ready_) ready_(parameter);
  });
}

void Tape::backward(GradientReady ready) {
  ready_ = std::move(ready);
  for (; !steps_.empty(); steps_.pop_back()) steps_.back()();
  used_.clear();
}

}  // namespace moiety
