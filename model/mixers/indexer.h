#pragma once

#include "model/nn/linear.h"
#include "model/nn/pass.h"
#include "runtime/ops/attention/indexer.h"

namespace moiety {

struct IndexerSpec {
  int64_t heads, head_size;
  bool paired;  // whether RoPE turns neighbours, and not the two halves of its columns
  bool learns;

  bool operator==(const IndexerSpec&) const = default;
};

// The projections of DeepSeek's lightning indexer. No gradient passes through them to the model.
class Indexer {
 public:
  Indexer(const IndexerSpec& spec, int64_t width, int64_t query_rank, const Scope& scope);

  // Each is for the pass's own rows.
  Var keys(Tape& tape, const Var& x, const ops::Rope& rope) const;
  ops::IndexInputs with_queries(Tape& tape, const Var& x, const Var& query_latent,
                                const ops::Rope& rope, const Var& keys) const;

  // With the selection of `top_k` keys, and any loss.
  Cost cost(const Workload& work, int64_t top_k) const;

 private:
  Var rotated(Tape& tape, const Var& heads, const ops::Rope& rope, DType precision) const;

  IndexerSpec spec_;
  Linear query_, key_;
  Parameter &key_norm_, &key_norm_bias_;
  Linear head_weights_;
};

}  // namespace moiety
