#include "model/mixers/self_attention.h"

#include "model/batch.h"
#include "runtime/ops/linear.h"

namespace moiety {

SelfAttention::SelfAttention(const config::Model& model, int layer, const Declarer& declare)
    : layer_(layer),
      heads_(heads_of(model)),
      window_(window_of(model, layer)),
      epsilon_(static_cast<float>(model.norm_epsilon())),
      qkv_(&declare.matrix("qkv", heads_.width(), model.width())) {
  const config::Attention& settings = model.attention();
  if (settings.qkv_bias()) qkv_bias_ = &declare.zeros("qkv_bias", heads_.width());
  if (settings.qk_norm() != config::Attention::NONE) {
    const bool per_head = settings.qk_norm() == config::Attention::PER_HEAD;
    query_norm_ = &declare.ones("query_norm", per_head ? heads_.size : heads_.query_width());
    key_norm_ = &declare.ones("key_norm", per_head ? heads_.size : heads_.key_width());
  }
  output_ = &declare.matrix("output", model.width(), heads_.query_width());
  if (settings.output_bias()) output_bias_ = &declare.zeros("output_bias", model.width());
  if (settings.modality_bias()) {
    modality_bias_ = &declare.zeros("modality_bias", heads_.queries * kModalities * kModalities);
  }
}

Var SelfAttention::forward(const Pass& pass, const Var& x) const {
  const Var qkv =
      ops::norm_and_rotate(pass.tape, ops::linear(pass.tape, x, *qkv_, qkv_bias_), heads_,
                           {pass.positions, pass.angles, query_norm_, key_norm_, epsilon_});
  const Tensor& kinds = pass.kinds.numbers;
  const ops::AttentionRule rule{.window = window_,
                                .bias = {modality_bias_, kModalities, kinds,
                                         pass.cache == nullptr ? kinds : pass.cache->kinds}};
  const Var mixed = pass.cache == nullptr
                        ? ops::attention(pass.tape, qkv, heads_, pass.spans, rule)
                        : Var(ops::cached_attention(qkv.value, pass.cache->layers[layer_], heads_,
                                                    pass.spans, rule));
  return ops::linear(pass.tape, mixed, *output_, output_bias_);
}

}  // namespace moiety
