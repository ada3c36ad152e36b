// Who updates what. Every trained element has one owner among the ranks that hold it: the owner
// sums its gradient, keeps its optimizer state and sends the new value to the others. Freezing
// changes no owner, so that a stage moves no state.
#pragma once

#include <memory>
#include <vector>

#include "parallel/experts/expert_group.h"

namespace moiety {

struct Shard {
  const Parameter* parameter;
  int32_t expert;  // -1 if the parameter has none
  Range elements;  // of this rank's tensor
  int owner;
  std::shared_ptr<const std::vector<int>> holders;  // in order, this rank among them

  bool replicated() const { return holders->size() > 1; }
  bool requires_grad() const { return parameter->requires_grad(); }
  Tensor value() const { return parameter->value_of(elements); }
  Tensor gradient() const { return parameter->gradient_of(elements); }
};

// Shards that travel together. All ranks have the same list of buckets, each with the shards
// that it holds.
struct Bucket {
  std::vector<const Parameter*> parameters;
  std::vector<Shard> shards;
};

// The most that a bucket holds: elements outside the experts, of which the model has `replicated`,
// or else tensors of `size` elements that are each one expert's.
int64_t bucket_capacity(int64_t replicated);
int64_t experts_in_bucket(int64_t size);

// In the order of their first parameters.
std::vector<Bucket> make_buckets(const ParameterStore& store, const ExpertGroup& group);

// The part of one expert's tensor that the holder at `index` owns. It may be empty.
Range stretch_of(const Parameter& parameter, int64_t index, int64_t holders);

}  // namespace moiety
