#pragma once

#include <optional>

#include "model/mixers/indexer.h"
#include "model/nn/module.h"
#include "model/nn/norm.h"

namespace moiety {

struct LatentAttentionSpec {
  using Built = class LatentAttention;
  int64_t width;
  Heads heads;  // as many keys as queries. A head's last rope.size() columns are rotated
  int64_t kv_rank;
  int64_t query_rank;  // 0 if the queries come straight from the input
  float scale;         // of the scores
  int64_t window;
  RopeSpec rope;
  Bias latent_bias, output_bias;
  int64_t top_k = 0;  // of the keys that a query sees, if an indexer selects them
  std::optional<IndexerSpec> indexer = {};  // without one, it takes the last one's selection

  bool operator==(const LatentAttentionSpec&) const = default;
};

// Multi-head latent attention (MLA), from DeepSeek-V2, and V3.2's sparse attention.
class LatentAttention final : public Module {
 public:
  LatentAttention(const LatentAttentionSpec& spec, const Scope& scope);

  AsyncVar forward(Tape& tape, const Pass& pass, const Var& x) const override;
  Cost cost(const Workload& work) const override;

 private:
  int64_t unrotated() const { return spec_.heads.size - spec_.rope.size(); }
  int64_t cache_width() const { return spec_.kv_rank + spec_.rope.size(); }
  ops::AttentionOptions options() const { return {.window = spec_.window, .scale = spec_.scale}; }
  bool is_sparse(const Pass& pass) const;
  Var attend_sparsely(Tape& tape, const Pass& pass, const Var& queries, const Var& latents,
                      const ops::IndexInputs& index) const;
  Cost sparse_cost(const Workload& work) const;
  Var attend_in_latent_space(const Tensor& queries, const Tensor& cache,
                             const std::vector<Span>& spans) const;

  LatentAttentionSpec spec_;
  std::optional<Linear> query_down_;
  std::optional<Norm> query_norm_;
  Linear query_;
  Linear kv_down_;  // to the latent, and the rotated key that all heads share
  Norm kv_norm_;
  Linear kv_up_;  // for each head, its key's unrotated part and its value
  Linear output_;
  std::optional<Indexer> indexer_;
  std::shared_ptr<const Rope> rope_;
};

}  // namespace moiety
