#pragma once

#include "model/config/architecture.h"
#include "model/nn/pass.h"
#include "model/nn/scope.h"

namespace moiety {

class SelfAttention {
 public:
  SelfAttention(const config::Model& model, int layer, const Declarer& declare);

  Var forward(const Pass& pass, const Var& x) const;

 private:
  int layer_;
  Heads heads_;
  int64_t window_;
  float epsilon_;
  const Parameter* qkv_;
  const Parameter* qkv_bias_ = nullptr;
  const Parameter* query_norm_ = nullptr;
  const Parameter* key_norm_ = nullptr;
  const Parameter* output_ = nullptr;
  const Parameter* output_bias_ = nullptr;
  const Parameter* modality_bias_ = nullptr;
};

}  // namespace moiety
