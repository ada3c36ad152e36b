#pragma once

#include "model/config/architecture.pb.h"
#include "model/nn/linear.h"
#include "model/nn/module.h"

namespace moiety {

struct SelfAttentionSpec {
  using Built = class SelfAttention;

  int64_t width;
  Heads heads;
  float scale;  // of the scores
  bool causal = true;
  int64_t window = 0;
  std::optional<RopeSpec> rope = {};
  config::Attention::QkNorm qk_norm = config::Attention::NONE;
  double epsilon = 0;
  Bias qkv_bias = Bias::kNone, output_bias = Bias::kNone;
  bool modality_bias = false;
  bool sinks = false;
  bool zero_centered = false;  // of QK-norm
  bool output_gate = false;    // its rows come before the queries', in the same part
  bool value_norm = false;
  bool values_from_keys = false;

  bool operator==(const SelfAttentionSpec&) const = default;
};

// Multi-head or grouped-query attention.
class SelfAttention final : public Module {
 public:
  SelfAttention(const SelfAttentionSpec& spec, const Scope& scope);

  AsyncVar forward(Tape& tape, const Pass& pass, const Var& x) const override;
  Cost cost(const Workload& work) const override;

 private:
  const Parameter* declare_norm(const Scope& scope, const char* name, int64_t width) const;
  Var norm_and_rotate(Tape& tape, const Pass& pass, Var qkv, const Tensor& apart) const;
  ops::AttentionOptions options() const {
    return {.window = spec_.window, .causal = spec_.causal, .scale = spec_.scale};
  }

  SelfAttentionSpec spec_;
  Linear qkv_;
  const Parameter* query_norm_;
  const Parameter* key_norm_;
  Linear output_;
  const Parameter* modality_bias_ = nullptr;
  const Parameter* sinks_ = nullptr;
  std::shared_ptr<const Rope> rope_;
  std::shared_ptr<const Rope> no_rope_;  // for norms alone
  mutable Parameter ones_;               // stands for the weight that the values' norm lacks
};

}  // namespace moiety
