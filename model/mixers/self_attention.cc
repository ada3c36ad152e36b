#include "model/mixers/self_attention.h"

#include "runtime/ops/attention/fused.h"

namespace moiety {

SelfAttention::SelfAttention(const SelfAttentionSpec& spec, const Scope& scope)
    : spec_(spec),
      qkv_(Linear::fused(scope, "qkv",
                         {{"q", spec.heads.query_width()},
                          {"k", spec.heads.key_width()},
                          {"v", spec.heads.keys * spec.heads.value_size}},
                         spec.width, spec.qkv_bias)),
      query_norm_(declare_norm(scope, "query_norm", spec.heads.query_width())),
      key_norm_(declare_norm(scope, "key_norm", spec.heads.key_width())),
      output_(scope, "output", spec.width, spec.heads.output_width(), spec.output_bias) {
  if (spec.modality_bias)
    modality_bias_ = &scope.zeros("modality_bias", spec.heads.queries * kModalities * kModalities);
  if (spec.rope) rope_ = scope.rope(*spec.rope);
}

const Parameter* SelfAttention::declare_norm(const Scope& scope, const char* name,
                                             int64_t width) const {
  if (spec_.qk_norm == config::Attention::NONE) return nullptr;
  return &scope.ones(name, spec_.qk_norm == config::Attention::PER_HEAD ? spec_.heads.size : width);
}

AsyncVar SelfAttention::forward(Tape& tape, const Pass& pass, const Var& x) const {
  const Heads& heads = spec_.heads;
  Var qkv = qkv_.forward(tape, x);  // [rows, heads.width()]
  if (rope_) {
    int64_t longest = 1;
    for (const Span& span : pass.spans) longest = larger(longest, span.keys.size());
    qkv = ops::norm_and_rotate(
        tape, qkv, {{heads.query_columns(), query_norm_}, {heads.key_columns(), key_norm_}},
        {pass.positions, rope_->table(pass.device(), longest), static_cast<float>(spec_.epsilon)});
  }
  ops::Qkv views = ops::qkv_views(qkv, heads);
  ops::AttentionOptions settings = options();
  settings.bias = {modality_bias_, kModalities, pass.modality_numbers, pass.modality_numbers};
  if (pass.cache != nullptr) {
    Tensor& cache = pass.cache->of_module[this];  // [cache rows, keys and values]
    if (!cache.defined()) cache = qkv.value.like({pass.cache->rows(), heads.kv_width()});
    ops::append_to_cache(cache, qkv.value, heads.query_width(), pass.spans);
    views = ops::qkv_views(qkv, Var(cache), heads);
    settings.bias.key_kinds = pass.cache->modalities;
  }
  return output_.forward(tape, ops::attention(tape, views, pass.spans, settings).out);
}

Cost SelfAttention::cost(const Workload& work) const {
  const Heads& heads = spec_.heads;
  const AttentionSite site{.part = work.part.empty() ? "attention" : work.part,
                           .heads = heads,
                           .queries = work.length,
                           .keys = work.length,
                           .options = options(),
                           .biased = spec_.modality_bias};
  const double tokens = work.tokens();
  const double length = real(work.length);
  const double window = spec_.window == 0 ? length : std::min(length, real(spec_.window));
  const double keys = spec_.causal ? window - window * window / length / 2 : length;  // on average
  const double scores = tokens * keys * real(heads.queries);

  const double row = work.bytes(spec_.width);
  const double qkv = work.bytes(heads.width());
  const double out = work.bytes(heads.output_width());
  const double lse = work.is_fused(site)
                         ? real(ops::fused_attention_kept_bytes(heads, std::llround(tokens),
                                                                work.length, work.packed))
                         : tokens * kWord * real(heads.queries);
  const double bias_parts = modality_bias_ == nullptr ? 0 : kWord * real(modality_bias_->size());
  // Backward has the gradients of qkv, of the output and of two rows. Forward has qkv before RoPE.
  const double passing = out + row + (work.with_backward ? qkv + row : 2 * qkv) + bias_parts;
  // Traffic: qkv passes the GEMM, RoPE and attention, in both directions. On the CPU the scores do
  // too.
  return {.flops = qkv_.flops(tokens) + output_.flops(tokens) +
                   2 * scores * real(heads.size + heads.value_size),
          .repeated_flops = 2 * scores * real(heads.size),
          .traffic = tokens * 6 * real(heads.width()) + (work.tiling.small_tasks ? 8 * scores : 0),
          .saved = work.if_backward(tokens * (out + (query_norm_ != nullptr ? 2 : 1) * qkv) + lse),
          .scratch = attention_scratch(work, site) + work.half_tokens() * passing +
                     work.other_half_in_flight(),
          .saved_if_deferred = tokens * (qkv + row),
          .tables = rope_ ? kWord * real(Rope::rows_for(work.length) * rope_->spec().size) : 0,
          .cache = spec_.causal ? work.bytes(heads.kv_width()) : 0};
}

}  // namespace moiety
