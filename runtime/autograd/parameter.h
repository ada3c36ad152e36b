#pragma once

#include <deque>
#include <map>
#include <string>
#include <vector>

#include "runtime/base/attention_shape.h"
#include "runtime/base/quantization.h"
#include "runtime/core/tensor.h"

namespace moiety {

// Which ranks hold a parameter. It is replicated on all of them, or else it is expert-parallel:
// each expert has a tensor of the parameter's shape, and a rank stacks those that it holds.
struct Placement {
  int32_t experts = 0;              // in the whole layer; 0 if it is replicated
  std::vector<int32_t> slots = {};  // the expert, or -1, in each slot of this rank's stack
  int layer = 0;                    // among the MoE layers
};

// Consecutive rows that other programs keep as a tensor of their own, such as "q" in a fused QKV.
struct Part {
  std::string name;
  int64_t rows;
};

struct ParameterSpec {
  std::string name;
  Shape shape;
  // Starts at `constant`, plus random values of this deviation.
  float deviation = 0;
  float constant = 0;
  bool always_fp32 = false;
  bool trained = true;  // false for what PyTorch calls a buffer
  Placement placement = {};
  std::vector<Part> parts = {};  // empty unless it is fused
  // Parameters that are fetched and released together, as in FSDP. Units count up through a model.
  int unit = 0;
  bool uniform = false;        // whether it starts between minus and plus `deviation` instead
  bool zero_centered = false;  // of a norm's weight w: whether the norm scales by 1 + w
  bool hidden = false;         // whether it is a matrix inside a block, other than a router's
};

struct Storage {
  Tensor value = {};  // the optimizer keeps the fp32 master weights of a bf16 value
  Tensor grad = {};   // fp32
};

class ParameterStore;
struct Parameter;

// LoRA: adds scale · bᵀ · a to the rows of a matrix from `first_row` on. b is the transpose of
// PEFT's B, so that its rows are aligned whatever the rank.
struct Adapter {
  const Parameter* a;  // [rank, inputs]
  const Parameter* b;  // [rank, outputs]
  int64_t first_row;
  float scale;
};

// Rows of a parameter that give an attention's queries or keys: a run for each key head. With all
// such runs of a head multiplied by γ to their `power`, its logits are multiplied by γ.
struct LogitRows {
  const Parameter* site;  // the weight of the queries, which stands for the attention
  HeadColumns runs;
  double power;
};

struct Parameter : ParameterSpec {
  size_t index = 0;  // in the order of declaration
  const ParameterStore* store = nullptr;
  std::string kind = {};  // names its GEMMs in profiles, alike in all layers
  bool frozen = false;    // it changes only between steps, and on all ranks alike
  Storage working = {};   // what ops compute with
  // Each slot's offloaded storage. If there is any, `working` is a buffer that layers share.
  std::vector<Storage> kept = {};
  std::vector<LogitRows> logit_rows = {};

  // In a pipeline, a rank holds only the units of its stage, and the last stage what the head
  // reads.
  bool held = true;
  bool read_by_head = false;
  // If it is sharded, `working` exists only while its unit is in use. The rank keeps the runs of
  // elements that it owns, by their first.
  bool sharded = false;
  std::map<int64_t, Storage> shards = {};

  // Whether it is a weight that LoRA leaves as it is. Those are not trained, and in no checkpoint.
  bool in_base = false;
  bool exact_in_bf16 = false;
  // If it has one, the value is int32 words, which an op expands for as long as it needs them.
  Quantization quantization = Quantization::kNone;
  Tensor levels = {};
  std::vector<Adapter> adapters = {};

  bool quantized() const { return quantization != Quantization::kNone; }

  // If not, it has no gradient, and ops skip the work that would go into one.
  bool requires_grad() const { return trained && !frozen; }

  // For ops. Each first has the store's keepers bring the parameter up to date, so it is never
  // stale. It may be elsewhere by backward, so an op asks again then.
  const Tensor& value() const;
  const Tensor& grad() const;

  // For the optimizer: some elements of one slot, wherever that lives between uses.
  Storage stored(Range elements) const;
  Tensor stored_value(int64_t slot) const;
  DType dtype() const;  // of its value
  DType dtype(DType precision, const Tiling& tiling) const;
  Shape value_shape() const;    // of one slot
  Shape shape_on_rank() const;  // of all slots
  void allocate();

  bool of_experts() const { return placement.experts > 0; }
  int64_t slots() const { return larger(1, std::ssize(placement.slots)); }
  // `slots()` if the rank does not hold the expert.
  int64_t slot_of(int32_t expert) const;
  int64_t size() const { return slots() * element_count(shape); }  // on this rank
  int64_t global_size() const { return larger(1, placement.experts) * element_count(shape); }
  // A name that no layout changes, such as "layers.0.experts.7.down".
  std::string key_of_expert(int32_t expert) const;
};

// For a parameter that an op may lack.
inline bool requires_grad(const Parameter* parameter) {
  return parameter != nullptr && parameter->requires_grad();
}
inline const float* fp32_values(const Parameter* parameter) {
  return parameter == nullptr ? nullptr : parameter->value().data<float>();
}

// Some consecutive elements of a whole parameter, or of one expert's part of it. Weights are set,
// saved and loaded by slices, so none of that needs to know the layout.
struct Slice {
  const Parameter* parameter;
  int32_t expert;  // -1 if the parameter has none
  Range elements;
  Tensor data;  // of a quantized parameter, the words of a whole slot

  std::string key() const { return parameter->key_of_expert(expert); }
};

// `data` stands for these of the elements that the rank holds, which lie within one slot.
Slice slice_of(const Parameter& parameter, Range elements, Tensor data);

// Each value depends on the seed, the slice's key and its index alone.
void initialize(const Slice& slice, uint64_t seed);

// Has some of a store's parameters elsewhere between their uses: sharded over ranks, or offloaded.
// The store consults it as long as it lives. Only `acquire` is needed for right results.
class ParameterKeeper {
 public:
  explicit ParameterKeeper(ParameterStore& store);
  virtual ~ParameterKeeper();
  ParameterKeeper(const ParameterKeeper&) = delete;
  ParameterKeeper& operator=(const ParameterKeeper&) = delete;

  // Compute that is queued after this may read the value and, if asked, add to the gradient.
  virtual void acquire(const Parameter& parameter, bool with_gradient) = 0;
  // The unit will be acquired soon. All ranks say so together, so this may start a collective.
  virtual void prefetch(int unit, bool with_gradients) = 0;
  // All work on the unit has been queued, in this direction of the pass.
  virtual void release(int /*unit*/) {}
  // Brings Parameter::stored up to date, and forgets any copies of it.
  virtual void flush() = 0;
  // Gives gradients to those of its parameters that have begun to require one.
  virtual void allocate_gradients() {}

 protected:
  ParameterStore& store_;
};

// Owns a model's parameters. They are all declared before any memory is taken.
class ParameterStore {
 public:
  // Like PyTorch's meta device: it gives names and shapes, and cannot allocate.
  ParameterStore() = default;
  ParameterStore(Device& device, DType precision) : device_(&device), precision_(precision) {}
  ParameterStore(const ParameterStore&) = delete;
  ParameterStore& operator=(const ParameterStore&) = delete;

  // One-dimensional parameters are always fp32.
  Parameter& declare(ParameterSpec spec);

  // Values are undefined until their slices are filled. Gradients start at zero.
  void allocate(bool with_gradients);
  // After parameters have been frozen or thawed.
  void release_frozen_gradients();
  void allocate_gradients();
  // All that this rank keeps. All ranks call this together, since it flushes.
  std::vector<Slice> value_slices() const;

  // The newest first, so that the all-gather of an offloaded expert comes before its copy.
  const std::deque<ParameterKeeper*>& keepers() const { return keepers_; }
  void flush() const;
  // Backward ends at the first parameter that requires a gradient.
  bool backward_reaches(int unit) const;

  std::deque<Parameter>& all() { return parameters_; }
  const std::deque<Parameter>& all() const { return parameters_; }
  Device& device() const { return *device_; }
  DType precision() const { return precision_; }

 private:
  friend class ParameterKeeper;

  Device* device_ = nullptr;
  DType precision_ = DType::kF32;
  std::deque<Parameter> parameters_;
  std::deque<ParameterKeeper*> keepers_;
};

}  // namespace moiety
