#pragma once

#include <any>
#include <deque>
#include <functional>
#include <memory>
#include <unordered_set>
#include <vector>

#include "runtime/autograd/parameter.h"

namespace moiety {

// Where the gradient of one value collects. It does not keep the value alive.
class Gradient {
 public:
  Gradient(const Tensor& value, bool wanted)
      : required(wanted), device_(value.device()), dtype_(value.dtype()), shape_(value.shape()) {}

  // Does nothing unless the gradient is required.
  void add(Tensor contribution);
  // Undefined if nothing has been added.
  const Tensor& sum() const { return sum_; }
  // For the op that made the value: the sum, or zeros if the value went unused.
  Tensor take();
  // The same, in memory that no other gradient shares.
  Tensor take_to_overwrite();
  // Memory for ops that each write their own rows, and between them all rows.
  const Tensor& rows_to_fill();
  // Of the value's type and shape, with undefined contents.
  Tensor new_tensor() const { return {device_, dtype_, shape_}; }

  bool required;

 private:
  Device& device_;
  DType dtype_;
  Shape shape_;
  Tensor sum_;
};

struct Var {
  Tensor value;
  std::shared_ptr<Gradient> grad;

  Var() = default;
  explicit Var(Tensor tensor, bool requires_grad = true)
      : value(std::move(tensor)), grad(std::make_shared<Gradient>(value, requires_grad)) {}
  bool defined() const { return value.defined(); }
  bool requires_grad() const { return grad != nullptr && grad->required; }
};

// Reverse-mode autograd. An op queues its forward work, and records a step for backward.
class Tape {
 public:
  using Step = std::function<void()>;
  using GradientReady = std::function<void(const Parameter&)>;
  // Some ops, for `checkpoint`. It holds what it needs by value, and gives the same bits each time.
  using Section = std::function<std::vector<Var>(Tape&, const std::vector<Var>& inputs)>;

  // An input or output of an op. It may be an undefined Var or a null Parameter.
  struct Node {
    // NOLINTBEGIN(google-explicit-constructor)
    Node(const Var& var) : grad(var.grad.get()) {}
    Node(const Parameter& weight) : parameter(&weight) {}
    Node(const Parameter* weight) : parameter(weight) {}
    // NOLINTEND(google-explicit-constructor)

    Gradient* grad = nullptr;
    const Parameter* parameter = nullptr;
  };
  using Nodes = std::vector<Node>;

  // One that does not record is PyTorch's no_grad.
  explicit Tape(bool recording = true) : recording_(recording) {}
  Tape(const Tape&) = delete;
  Tape& operator=(const Tape&) = delete;

  bool recording() const { return recording_; }
  // Whether an op on these inputs will be recorded, and so must save what its backward needs.
  bool records(const Nodes& inputs) const { return recording_ && any_requires_grad(inputs); }

  // The outputs require a gradient if any input does, and only then is the step kept. Steps run in
  // exact reverse order, and what one captured is released right after it.
  void record(const Nodes& inputs, const Nodes& outputs, Step step);
  // For what must happen at this point of backward, but is no op's gradient.
  void on_backward(Step step) {
    if (recording_) steps_.push_back(std::move(step));
  }

  // `ready` hears of each parameter once the last addition to its gradient has been queued.
  void backward(GradientReady ready = nullptr);
  // The same in two parts, for a pipeline: all but the weight gradients, and then those.
  void backward_to_inputs(GradientReady ready);
  void finish_backward();

  // Activation checkpointing: runs the section, keeps only its inputs, and runs it again in
  // backward.
  std::vector<Var> checkpoint(const std::vector<Var>& inputs, const Section& section);
  // Whether this is that second run, which must add nothing to any statistic.
  bool recomputing() const { return recomputing_; }
  // What `compute` gives, or in that second run what it gave in the first.
  template <class Compute>
  auto remember(const Compute& compute) -> decltype(compute()) {
    if (recomputing_) return std::any_cast<decltype(compute())>(remembered_->at(recalled_++));
    auto value = compute();
    if (remembered_) remembered_->emplace_back(value);
    return value;
  }

  // Deferred weight gradients. The next step of backward needs only an op's input gradient, so its
  // weight gradient can wait in a queue until compute would otherwise wait for an all-to-all. The
  // queue keeps its order, so the sums keep their bits.
  void set_deferring(bool deferring) { deferring_ = deferring; }
  bool defers() const { return deferring_ || holding_; }
  // For a step of backward: runs the work now, or at the next `run_deferred`.
  void add_weight_gradient(std::initializer_list<const Parameter*> parameters, Step work);
  void run_deferred();
  // The weight gradients of the ops recorded so far stay in the queue to the very end of backward.
  // The embedding's gradient is the last to be reduced, and they give that something to hide under.
  void hold_earlier_weight_gradients();

  // For a point between an all-to-all's start and its wait: lets another micro-batch's pass run,
  // now and again in backward. Every rank of a stage must yield equally often, whatever its data.
  void yield();
  void on_yield(Step other) { yield_ = std::move(other); }
  bool takes_turns() const { return yield_ != nullptr; }

 private:
  static bool any_requires_grad(const Nodes& nodes);
  void use(const Parameter& parameter);

  bool recording_;
  std::vector<Step> steps_;
  std::unordered_set<const Parameter*> used_;
  GradientReady ready_;
  Step yield_;

  // For the two runs of a section.
  Tape* outer_ = nullptr;  // which hears of the parameters that the first run uses
  std::shared_ptr<std::deque<std::any>> remembered_;
  bool recomputing_ = false;
  size_t recalled_ = 0;

  bool deferring_ = false;
  bool holding_ = false;
  bool holding_all_ = false;
  std::vector<Step> deferred_;
  std::unordered_set<const Parameter*> held_;
};

// One term of the objective. There is no scalar at the root of the tape: a loss op knows its
// weight from the start, which lets it compute its gradient while its inputs are at hand.
struct LossTerm {
  Tensor total;      // one fp64 value
  double scale = 1;  // turns the op's sum into its share of the step's mean
  float weight = 1;
  float smoothing = 0;  // of the labels, for a cross-entropy

  float gradient_scale() const { return static_cast<float>(scale * weight); }
  // Both add scale · the sum of some fp32 values to the total, unless the tape is recomputing.
  void add(const Tape& tape, const Tensor& values) const;
  void add_column(const Tape& tape, const Matrix& column, int64_t rows, double divisor = 1) const;
};

}  // namespace moiety
