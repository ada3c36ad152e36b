// Which Hugging Face tensor is which part of which of our weights.
#pragma once

#include <string>
#include <vector>

#include "model/hf/family.h"
#include "runtime/core/tensor.h"

namespace moiety {

struct HfTensor {
  // Where an expert's matrix lies in a file that keeps all of a layer's in one tensor.
  struct Fused {
    std::string name;
    Shape shape;
    int64_t first = 0;
  };
  // Elements of ours that are consecutive in this tensor too, from `first` on.
  struct Run {
    Range elements;
    int64_t first;
  };

  std::string name;
  Shape shape;
  // Our weight, by its key. Empty for a tensor that the family always has but this model has no
  // use for; zeros will do for it.
  std::string key;
  Shape key_shape;
  int64_t first = 0;             // the element of ours at which it starts
  int64_t interleaved_head = 0;  // the head size, if each head's rows are in another order
  int32_t expert = -1;
  bool is_router = false;
  bool trained = true;
  Fused fused = {};

  // Of those of our `elements` that it holds.
  std::vector<Run> runs(Range elements) const;
};

// All tensors of a resolved architecture, layer by layer. A selection bias that the family cannot
// store is left out.
std::vector<HfTensor> hf_tensors(const config::Model& model, const HfFamily& family);

}  // namespace moiety
