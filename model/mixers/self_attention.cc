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
  const Var qkv = ops::norm_and_rotate(
      pass.tape, ops::linear(pass.tape, x, *qkv_, qkv_bias_),
      {{heads_.query_columns(), query_norm_}, {heads_.key_columns(), key_norm_}},
      {pass.positions, pass.angles, epsilon_});
  const Tensor& kinds = pass.kinds.numbers;
  ops::AttentionOptions options{.window = window_,
                                .bias = {modality_bias_, kModalities, kinds, kinds}};
  ops::Qkv views = ops::qkv_views(qkv, heads_);
  if (pass.cache != nullptr) {
    const Tensor& cache = pass.cache->layers[layer_];
    ops::append_to_cache(cache, qkv.value, heads_.query_width(), pass.spans);
    views = ops::qkv_views(qkv, Var(cache), heads_);
    options.bias.key_kinds = pass.cache->kinds;
  }
  const Var mixed = ops::attention(pass.tape, views, pass.spans, options).out;
  return ops::linear(pass.tape, mixed, *output_, output_bias_);
}

}  // namespace moiety
