#include "runtime/autograd/tape.h"

#include <algorithm>
#include <utility>

#include "runtime/math/arithmetic.h"

namespace moiety {

void Gradient::add(Tensor contribution) {
  if (!required) return;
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
  if (!sum_.defined()) sum_ = new_tensor();
  return sum_;
}

bool Tape::any_requires_grad(const Nodes& nodes) {
  return std::ranges::any_of(nodes, [](const Node& node) {
    return node.grad != nullptr ? node.grad->required : requires_grad(node.parameter);
  });
}

void Tape::record(const Nodes& inputs, const Nodes& outputs, Step step) {
  const bool required = any_requires_grad(inputs);
  for (const Node& output : outputs) {
    if (output.grad != nullptr) output.grad->required = required;
  }
  for (const Node& input : inputs) {
    if (requires_grad(input.parameter)) use(*input.parameter);
  }
  if (required) on_backward(std::move(step));
}

// A parameter's first use going forward is its last going backward, so its gradient is whole then.
void Tape::use(const Parameter& parameter) {
  if (outer_ != nullptr) outer_->use(parameter);
  if (!recording_ || !used_.insert(&parameter).second) return;
  on_backward([this, &parameter] {
    if (!ready_) return;
    // The grad-ready callback is deferred with the weight gradient. That also puts the
    // reduce-scatter that it starts behind the next all-to-all, which is needed sooner.
    if (holding_all_ || (holding_ ? held_.contains(&parameter) : deferring_)) {
      deferred_.emplace_back([this, &parameter] { ready_(parameter); });
    } else {
      ready_(parameter);
    }
  });
}

std::vector<Var> Tape::checkpoint(const std::vector<Var>& inputs, const Section& section) {
  if (!recording_) return section(*this, inputs);
  Tape first(false);
  first.outer_ = this;
  first.yield_ = yield_;
  first.remembered_ = std::make_shared<std::deque<std::any>>();
  std::vector<Var> outputs = section(first, inputs);
  if (!any_requires_grad({outputs.begin(), outputs.end()})) return outputs;
  std::vector<std::shared_ptr<Gradient>> doutputs;
  for (const Var& output : outputs) doutputs.push_back(output.grad);
  on_backward([this, inputs, section, doutputs, remembered = first.remembered_] {
    run_deferred();
    Tape again;
    again.remembered_ = remembered;
    again.recomputing_ = true;
    again.yield_ = yield_;
    again.deferring_ = defers();
    size_t index = 0;
    for (const Var& output : section(again, inputs)) output.grad->add(doutputs[index++]->take());
    again.backward();
  });
  return outputs;
}

void Tape::add_weight_gradient(std::initializer_list<const Parameter*> parameters, Step work) {
  if (!defers()) return work();
  if (holding_) held_.insert(parameters);
  deferred_.push_back(std::move(work));
}

void Tape::run_deferred() {
  if (holding_) return;
  for (Step& work : std::exchange(deferred_, {})) std::exchange(work, nullptr)();
}

void Tape::hold_earlier_weight_gradients() {
  on_backward([this] {
    if (takes_turns()) return;  // only a step's last pass reduces, and that has no partner
    run_deferred();
    holding_ = true;
  });
}

void Tape::yield() {
  if (yield_) yield_();
  // A recomputed block has had as many turns as the forward pass beside it.
  if (recomputing_) return;
  on_backward([this] {
    if (yield_) yield_();
  });
}

void Tape::backward(GradientReady ready) {
  ready_ = std::move(ready);
  for (; !steps_.empty(); steps_.pop_back()) steps_.back()();
  if (!holding_all_) finish_backward();
}

void Tape::backward_to_inputs(GradientReady ready) {
  holding_ = holding_all_ = true;
  backward(std::move(ready));
}

void Tape::finish_backward() {
  holding_ = holding_all_ = false;
  run_deferred();
  used_.clear();
  held_.clear();
}

void LossTerm::add(const Tape& tape, const Tensor& values) const {
  if (!tape.recomputing()) ops::add_sum_to_total(total, values, scale);
}

void LossTerm::add_column(const Tape& tape, const Matrix& column, int64_t rows,
                          double divisor) const {
  if (!tape.recomputing()) ops::add_to_totals(total, column, rows, scale / divisor);
}

}  // namespace moiety
