// What the layers of one forward pass share.
#pragma once

#include <vector>

#include "runtime/ops/rotary.h"
#include "runtime/ops/router_losses.h"

namespace moiety {

// What MoE layers add to the objective and to the step's statistics. A term whose weight is 0 may
// be skipped. Scales are for one sequence in one layer.
struct RouterObjective {
  ops::RouterLossTerms router;
  LossTerm diversity, router_diversity;
  Tensor chosen, computed;  // fp64 [MoE layers, experts]: the load before and after dropping
};

// The keys and values of the tokens so far, for generation.
struct KvCache {
  std::vector<Tensor> layers;  // each [sequences · capacity, 2 · key width]
  int64_t capacity = 0;
  std::vector<int64_t> lengths;
};

struct Pass {
  Tape& tape;
  ops::Sequences sequences;
  std::vector<Span> spans;  // keys are rows of the cache, if there is one
  Tensor positions;
  Tensor angles;
  const RouterObjective* objective = nullptr;  // only in training
  const KvCache* cache = nullptr;              // only in generation
  Tensor modalities = {};  // int32, one for each row; undefined if the model takes only text

  Pass on(Tape& other, const RouterObjective* terms) const {
    return {other, sequences, spans, positions, angles, terms, cache, modalities};
  }
};

}  // namespace moiety
