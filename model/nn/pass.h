// What the layers of one forward pass share.
#pragma once

#include <vector>

#include "model/nn/objective.h"
#include "runtime/ops/attention/attention.h"
#include "runtime/ops/attention/rope.h"

namespace moiety {

// The keys and values of the tokens so far, for generation.
struct KvCache {
  std::vector<Tensor> layers;  // each [sequences · capacity, 2 · key width]
  int64_t capacity = 0;
  std::vector<int64_t> lengths;
  Tensor kinds = {};  // as in RowKinds, for each row of a layer
  // For gated fusion: the features of the media so far, the rows that each sequence has of them,
  // and each layer's keys and values of those, once it has made them.
  Tensor features = {};
  std::vector<Range> seen = {};
  std::vector<Tensor> cross_layers = {};
};

// The rows' modalities in other forms. Each is undefined unless the model reads it.
struct RowKinds {
  Tensor numbers;  // fp32
  Tensor one_hot;  // [rows, kModalities]
};

// What gated fusion attends to.
struct MediaContext {
  Var features;
  std::vector<Span> spans;
};

struct Pass {
  Tape& tape;
  ops::Sequences sequences;
  std::vector<Span> spans;  // keys are rows of the cache, if there is one
  Tensor positions;
  Tensor angles;
  const RouterObjective* objective = nullptr;  // only in training
  KvCache* cache = nullptr;                    // only in generation
  Observer* observer = nullptr;                // only for diagnostics
  Tensor modalities = {};  // int32, one for each row; undefined if the model takes only text
  RowKinds kinds = {};
  Tensor dropout_keys = {};  // undefined if nothing is dropped
  MediaContext context = {};

  Pass on(Tape& other, const RouterObjective* terms) const {
    return {other, sequences, spans,      positions, angles,       terms,
            cache, observer,  modalities, kinds,     dropout_keys, context};
  }
};

}  // namespace moiety
