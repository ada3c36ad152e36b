#include "runtime/autograd/tape.h"

#include <utility>

#include "runtime/math/arithmetic.h"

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

Tape Tape::passing_uses_to(Tape& other) {
  Tape tape(false);
  tape.heir_ = &other;
  return tape;
}

void Tape::use(const Parameter& parameter) {
  if (!parameter.requires_grad()) return;
  if (heir_ != nullptr) heir_->use(parameter);
  // The first use going forward is the last going backward.
  if (!recording_ || !used_.insert(&parameter).second) return;
  record([this, &parameter] {
    if (!ready_) return;
    // Deferring this too puts a reduction behind the next transfer, which is needed sooner.
    if (holding_ ? held_.contains(&parameter) : deferring_) {
      deferred_.emplace_back([this, &parameter] { ready_(parameter); });
    } else {
      ready_(parameter);
    }
  });
}

void Tape::add_weight_gradient(std::initializer_list<const Parameter*> parameters,
                               std::function<void()> work) {
  if (holding_) held_.insert(parameters);
  defers() ? deferred_.push_back(std::move(work)) : work();
}

void Tape::run_deferred() {
  if (holding_) return;
  for (std::function<void()>& work : std::exchange(deferred_, {})) std::exchange(work, nullptr)();
}

void Tape::hold_earlier_weight_gradients() {
  record([this] {
    run_deferred();
    holding_ = true;
  });
}

void Tape::backward(GradientReady ready) {
  ready_ = std::move(ready);
  for (; !steps_.empty(); steps_.pop_back()) steps_.back()();
  holding_ = false;
  run_deferred();
  used_.clear();
  held_.clear();
}

}  // namespace moiety
