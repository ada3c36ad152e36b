#pragma once

#include <deque>
#include <functional>
#include <string>
#include <vector>

#include "runtime/core/tensor.h"

namespace moiety {

struct ParameterSpec {
  std::string name;
  Shape shape;  // of one expert's part, if it has experts
  // Starts with random values of this deviation or, if that is 0, at `constant`.
  float deviation = 0;
  float constant = 0;
  bool always_fp32 = false;
  bool trained = true;
  // The expert, or -1, in each slot of a leading axis. Empty if every rank holds the whole tensor.
  std::vector<int32_t> experts = {};
  int layer = 0;      // of those with experts
  bool late = false;  // its gradient is held back to the very end of backward
};

// Where one slot lives between passes, if its parameter's own tensors only stage it.
struct SlotStorage {
  Tensor value, grad;
};

// The optimizer keeps the fp32 master of a bf16 value.
struct Parameter : ParameterSpec {
  size_t index = 0;  // in the order of declaration
  Tensor value = {};
  Tensor grad = {};  // fp32; ops add to it
  std::vector<SlotStorage> homes = {};
  bool frozen = false;  // it changes only between steps, and on all ranks alike

  // If not, it has no `grad`, and ops must skip the work that would go into that.
  bool requires_grad() const { return trained && !frozen; }
  void allocate(Device& device, DType dtype);
  // Some elements of one slot, wherever that lives.
  Tensor value_of(Range elements) const;
  Tensor gradient_of(Range elements) const;

  // `slots()` if the rank does not hold the expert.
  int64_t slot_of(int32_t expert) const;
  bool of_experts() const { return !experts.empty(); }
  int64_t slots() const { return larger(1, std::ssize(experts)); }
  int64_t size() const { return slots() * element_count(shape); }

  // A name that no layout changes, such as "layers.0.experts.7.down".
  std::string key_of_expert(int32_t expert) const;
};

// Some consecutive elements of a whole parameter, or of one expert's part of it. Weights are set,
// saved and loaded by slices, so none of that needs to know the layout.
struct Slice {
  const Parameter* parameter;
  int32_t expert;  // -1 if the parameter has none
  Range elements;
  Tensor data;

  std::string key() const { return parameter->key_of_expert(expert); }
};

// `data` stands for these of the elements that the rank holds, which lie within one slot.
Slice slice_of(const Parameter& parameter, Range elements, Tensor data);

// Each value depends on the seed, the slice's key and its index alone.
void initialize(const Slice& slice, uint64_t seed);

// Owns a model's parameters. They are all declared first, so that their size is known before any
// memory is taken.
class ParameterStore {
 public:
  ParameterStore(Device& device, DType precision) : device_(device), precision_(precision) {}

  // One-dimensional parameters are always fp32.
  Parameter& declare(ParameterSpec spec);
  // Values are undefined until their slices are filled. Gradients start at zero.
  void allocate(bool with_gradients);
  void release_frozen_gradients();
  // Gives gradients of zero to those that have begun to learn.
  void follow_freezing();
  std::vector<Slice> value_slices() const;

  // Whether any parameter with an index in this range does.
  bool any_learns(Range indices) const;

  // A pass calls this before it reads the first `now` parameters. The first `next` will be soon.
  void request(size_t now, size_t next) const {
    if (supplier_) supplier_(now, next);
  }
  // Who hears those requests, and brings values that are out of date.
  void set_supplier(std::function<void(size_t, size_t)> supplier) {
    supplier_ = std::move(supplier);
  }

  std::deque<Parameter>& all() { return parameters_; }
  const std::deque<Parameter>& all() const { return parameters_; }
  Device& device() const { return device_; }
  DType precision() const { return precision_; }
  DType dtype_of(const Parameter& parameter) const {
    return parameter.always_fp32 ? DType::kF32 : precision_;
  }

 private:
  Device& device_;
  DType precision_;
  std::deque<Parameter> parameters_;
  std::function<void(size_t, size_t)> supplier_;
};

}  // namespace moiety
