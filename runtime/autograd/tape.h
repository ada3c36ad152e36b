#pragma once

#include <functional>
#include <memory>
#include <unordered_set>
#include <vector>

#include "runtime/autograd/parameter.h"

namespace moiety {

// Where the gradient of one value collects. It does not keep the value alive.
class Gradient {
 public:
  explicit Gradient(const Tensor& value)
      : device_(value.device()), dtype_(value.dtype()), shape_(value.shape()) {}

  void add(Tensor contribution);
  // Undefined if nothing has been added.
  const Tensor& sum() const { return sum_; }
  // For the op that made the value: the sum, or zeros if the value went unused.
  Tensor take();
  // The same, in memory that no other gradient shares.
  Tensor take_to_overwrite();
  // Memory for ops that each write their own rows, and between them all rows.
  const Tensor& rows_to_fill();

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
  explicit Var(Tensor tensor) : value(std::move(tensor)), grad(std::make_shared<Gradient>(value)) {}

  bool defined() const { return value.defined(); }
};

// One term of the objective. There is no scalar at the root of the tape: a loss op knows its
// weight from the start, which lets it compute its gradient while its inputs are at hand.
struct LossTerm {
  Tensor total;      // one fp64 value, to which the op adds scale · (its sum)
  double scale = 1;  // turns the op's sum into its share of the step's mean
  float weight = 1;
  float smoothing = 0;  // of the labels, for a cross-entropy

  float gradient_scale() const { return static_cast<float>(scale * weight); }
};

class Tape {
 public:
  using GradientReady = std::function<void(const Parameter&)>;

  explicit Tape(bool recording = true) : recording_(recording) {}
  // One that records nothing, for ops whose gradients `other` will compute.
  static Tape passing_uses_to(Tape& other);

  bool recording() const { return recording_; }

  // Steps run in exact reverse order. What a step captured is released right after it.
  void record(std::function<void()> step) {
    if (recording_) steps_.push_back(std::move(step));
  }

  // An op calls this before it records a step that adds to the parameter's gradient.
  void use(const Parameter& parameter);

  // `ready` hears of each parameter once the last addition to its gradient has been queued.
  void backward(GradientReady ready = nullptr);

  // Nothing in backward needs a weight's gradient, so that work can wait until there is a transfer
  // to hide. It keeps its order, and so its bits.
  void set_deferring(bool deferring) { deferring_ = deferring; }
  bool defers() const { return deferring_ || holding_; }
  // For a step of backward: runs the work now, or at the next `run_deferred`.
  void add_weight_gradient(std::initializer_list<const Parameter*> parameters,
                           std::function<void()> work);
  void run_deferred();
  // Weight gradients of the ops so far will be held to the end of backward, to run under the
  // reduction of the gradient that is finished last.
  void hold_earlier_weight_gradients();

 private:
  bool recording_;
  std::vector<std::function<void()>> steps_;
  std::unordered_set<const Parameter*> used_;
  GradientReady ready_;
  Tape* heir_ = nullptr;
  bool deferring_ = false;
  bool holding_ = false;
  std::vector<std::function<void()>> deferred_;
  std::unordered_set<const Parameter*> held_;
};

}  // namespace moiety
