#pragma once

#include <map>
#include <optional>

#include "model/batch.h"
#include "model/nn/hooks.h"
#include "parallel/context/context_group.h"
#include "parallel/experts/expert_group.h"
#include "runtime/ops/attention/selection.h"
#include "runtime/ops/recurrence/recurrence.h"

namespace moiety {

class FeatureCache;

// What generation keeps of the tokens so far. Sequence s has rows s · capacity and on.
struct KvCache {
  KvCache(int64_t sequences, int64_t most_tokens)
      : capacity(most_tokens), lengths(sequences), seen(sequences) {}
  int64_t rows() const { return std::ssize(lengths) * capacity; }

  int64_t capacity;
  std::vector<int64_t> lengths;
  std::map<const void*, Tensor> of_module;  // each makes its own, when it first runs
  // Those of recurrent layers. With any, a sequence can be cut back only to its start.
  std::map<const void*, ops::RecurrentState> states;
  Tensor modalities;  // as Pass::modality_numbers, for each row
  // For gated fusion: the features of the media so far, and the rows that each sequence has of
  // them.
  Tensor features;
  std::vector<Range> seen;
};

// What cross-attention attends to.
struct Context {
  Var features;
  std::vector<Span> spans;
};

// What the layers know of the rows in one forward pass: a micro-batch, half of one, or an encoder's
// items. Rows are packed, so activations are [rows, width] with no padding.
struct Pass {
  const ParameterStore* store;
  std::shared_ptr<const Batch> batch = {};  // null in an encoder
  const ExpertGroup* experts = nullptr;
  ForwardHooks* hooks = &ForwardHooks::none();
  KvCache* cache = nullptr;  // only in generation
  FeatureCache* features = nullptr;
  std::optional<uint64_t> dropout_seed = {};  // only in training
  bool is_half = false, is_last_half = true;
  // If there is one, the rank has only its part of the batch's rows. The documents, the spans and
  // the modality numbers still cover them all.
  const ContextGroup* context_group = nullptr;

  // The ranges of rows that attend to each other or, with a cache, that each sequence is fed.
  std::vector<Range> documents = {};
  std::vector<Span> spans = {};  // keys are rows of the cache, if there is one
  ops::Sequences sequences = {};
  Tensor positions = {};  // int32 [rows]

  // The embedding fills these in. Each is undefined unless the model reads it.
  Tensor modalities = {};        // int32 [rows]
  Tensor modality_numbers = {};  // the same in fp32
  Tensor modality_one_hot = {};  // [rows, kModalities]
  Tensor dropout_keys = {};
  Context context = {};
  // What the last indexer has selected, for the layers that share it.
  std::shared_ptr<ops::Selection> selection = std::make_shared<ops::Selection>();

  Device& device() const { return store->device(); }
  Range own_rows() const {
    const int64_t rows = std::ssize(batch->tokens);
    return context_group != nullptr ? context_group->part_of(rows) : Range{0, rows};
  }
  // The rank's part of a value for each of the batch's rows.
  template <class T>
  std::vector<T> own_part(const std::vector<T>& all) const {
    if (all.empty()) return {};
    return {all.begin() + own_rows().begin, all.begin() + own_rows().end};
  }
};

}  // namespace moiety
