#pragma once

#include <deque>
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
  // The expert in each slot of a leading axis. Empty if every rank holds the whole tensor.
  std::vector<int32_t> experts = {};
};

// The optimizer keeps the fp32 master of a bf16 value.
struct Parameter : ParameterSpec {
  Tensor value;
  Tensor grad;  // fp32; ops add to it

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

// Cuts `data`, which stands for these of the elements that the rank holds, at slot boundaries.
void append_slices(const Parameter& parameter, Range elements, const Tensor& data,
                   std::vector<Slice>& slices);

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
  std::vector<Slice> value_slices() const;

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
};

}  // namespace moiety
