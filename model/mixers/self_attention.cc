#include "model/mixers/self_attention.h"

#include "model/mixers/attend.h"
#include "runtime/ops/columns.h"
#include "runtime/ops/gated_norm.h"

namespace moiety {
namespace {

Linear declare_qkv(const SelfAttentionSpec& spec, const Scope& scope) {
  std::vector<Part> parts{{"q", (spec.output_gate ? 2 : 1) * spec.heads.query_width()},
                          {"k", spec.heads.key_width()}};
  if (!spec.values_from_keys) parts.push_back({"v", spec.heads.keys * spec.heads.value_size});
  return Linear::fused(scope, "qkv", parts, spec.width, spec.qkv_bias);
}

}  // namespace

SelfAttention::SelfAttention(const SelfAttentionSpec& spec, const Scope& scope)
    : spec_(spec),
      qkv_(declare_qkv(spec, scope)),
      query_norm_(declare_norm(scope, "query_norm", spec.heads.query_width())),
      key_norm_(declare_norm(scope, "key_norm", spec.heads.key_width())),
      output_(scope, "output", spec.width, spec.heads.output_width(), spec.output_bias) {
  if (spec.modality_bias)
    modality_bias_ = &scope.zeros("modality_bias", spec.heads.queries * kModalities * kModalities);
  if (spec.sinks) sinks_ = &scope.zeros("sinks", spec.heads.queries);
  if (spec.rope) rope_ = scope.rope(*spec.rope);
  if (spec.value_norm || (!spec.rope && query_norm_ != nullptr)) no_rope_ = scope.rope({{0}});
  for (HeadColumns rows : {spec.heads.group_columns(), spec.heads.key_columns()}) {
    rows.first += spec.output_gate ? spec.heads.query_width() : 0;
    qkv_.gives_logits(qkv_, rows);
  }
}

const Parameter* SelfAttention::declare_norm(const Scope& scope, const char* name,
                                             int64_t width) const {
  if (spec_.qk_norm == config::Attention::NONE) return nullptr;
  return &scope.norm(name, spec_.qk_norm == config::Attention::PER_HEAD ? spec_.heads.size : width,
                     spec_.zero_centered);
}

// RoPE works in place, unless QK-norm needs its input again.
Var SelfAttention::norm_and_rotate(Tape& tape, const Pass& pass, Var qkv,
                                   const Tensor& apart) const {
  const Heads& heads = spec_.heads;
  const auto with = [&](const Rope& rope) -> ops::Rope {
    return {pass.positions, rope.table(pass.device(), pass.spans),
            static_cast<float>(spec_.epsilon)};
  };
  if (rope_ || query_norm_ != nullptr) {
    qkv = ops::norm_and_rotate(
        tape, qkv, {{heads.query_columns(), query_norm_}, {heads.key_columns(), key_norm_}},
        with(rope_ ? *rope_ : *no_rope_), query_norm_ != nullptr ? apart : qkv.value);
  }
  if (!spec_.value_norm) return qkv;
  if (!ones_.working.value.defined()) {
    ones_.shape = {heads.value_size};
    ones_.trained = false;
    ones_.working.value = Tensor::from_host(pass.device(), std::vector<float>(heads.value_size, 1));
  }
  return ops::norm_and_rotate(tape, qkv, {{heads.value_columns(), &ones_}}, with(*no_rope_));
}

AsyncVar SelfAttention::forward(Tape& tape, const Pass& pass, const Var& x) const {
  const Heads& heads = spec_.heads;
  // The values can go straight to QK-norm's result.
  const bool diverts = query_norm_ != nullptr && !spec_.output_gate && !spec_.values_from_keys;
  const Tensor apart = diverts ? x.value.like({x.value.rows(), heads.width()}) : Tensor();
  Var qkv = qkv_.forward(tape, x, {apart, heads.value_columns().first});
  Var gates;
  if (spec_.output_gate) std::tie(gates, qkv) = ops::split_columns(tape, qkv, heads.query_width());
  if (spec_.values_from_keys)
    qkv = ops::join_columns(tape, qkv, ops::split_columns(tape, qkv, heads.query_width()).second);
  qkv = norm_and_rotate(tape, pass, qkv, apart);  // [rows, heads.width()]
  ops::Qkv views = ops::qkv_views(qkv, heads);
  ops::AttentionOptions settings = options();
  settings.sinks = sinks_;
  settings.bias = {modality_bias_, kModalities, pass.modality_numbers, pass.modality_numbers};
  if (pass.cache != nullptr) {
    Tensor& cache = pass.cache->of_module[this];  // [cache rows, keys and values]
    if (!cache.defined()) cache = qkv.value.like({pass.cache->rows(), heads.kv_width()});
    ops::append_to_cache(cache, qkv.value, heads.query_width(), pass.spans);
    views = ops::qkv_views(qkv, Var(cache), heads);
    settings.bias.key_kinds = pass.cache->modalities;
  }
  const Var attended = attend(tape, pass, qkv_.weight, views, pass.spans, settings);
  return output_.forward(tape,
                         gates.defined() ? ops::gate_elements(tape, attended, {gates}) : attended);
}

Cost SelfAttention::cost(const Workload& work) const {
  const Heads& heads = spec_.heads;
  const double tokens = work.tokens();
  const double row = work.bytes(spec_.width);
  const double qkv = work.bytes(heads.width());
  const double out = work.bytes(heads.output_width());
  double parts = 0;  // of the gradients of the bias and the sinks
  for (const Parameter* learned : {modality_bias_, sinks_})
    parts += learned == nullptr ? 0 : kWord * real(learned->size());
  // Backward has the gradients of qkv, of the output and of two rows. Forward has qkv before RoPE.
  const double passing = out + row + (work.with_backward ? qkv + row : 2 * qkv) + parts;

  Cost cost = self_attention_cost(work, {.part = work.part.empty() ? "attention" : work.part,
                                         .heads = heads,
                                         .queries = work.length,
                                         .keys = work.length,
                                         .options = options(),
                                         .biased = spec_.modality_bias,
                                         .has_sinks = spec_.sinks});
  cost.flops += qkv_.flops(tokens) + output_.flops(tokens);
  cost.traffic +=
      tokens * 6 * real(heads.width());  // through the GEMM, RoPE and attention, both ways
  const double gates = spec_.output_gate ? out : 0;
  const double copies = 1 + (query_norm_ != nullptr ? 1 : 0) + (spec_.value_norm ? 1 : 0);
  const bool rearranges = spec_.output_gate || spec_.values_from_keys || spec_.value_norm;
  cost.saved += work.if_backward(tokens * (out + 2 * gates + copies * qkv));
  cost.scratch += work.half_tokens() * (passing + (rearranges ? qkv + 2 * gates : 0));
  cost.saved_if_deferred = tokens * (qkv + gates + row);
  cost.saved_for_inputs += tokens * qkv;
  for (const auto& rope : {rope_, no_rope_})
    cost.tables += rope ? real(rope->table_bytes(work.length)) : 0;
  cost.cache = spec_.causal ? work.bytes(heads.kv_width()) : 0;
  return cost;
}

}  // namespace moiety
