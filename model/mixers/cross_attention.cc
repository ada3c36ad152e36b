#include "model/mixers/cross_attention.h"

namespace moiety {

CrossAttention::CrossAttention(const CrossAttentionSpec& spec, const Scope& scope)
    : spec_(spec),
      site_(scope.name()),
      query_(scope, "query", spec.heads.query_width(), spec.width),
      key_value_(Linear::fused(scope, "key_value",
                               {{"k", spec.heads.key_width()}, {"v", spec.heads.key_width()}},
                               spec.width)),
      output_(scope, "output", spec.width, spec.heads.output_width()) {
  if (spec.initial_gate) gate_ = &scope.filled("gate", 1, *spec.initial_gate);
  query_.gives_logits(query_, spec.heads.group_columns());
  key_value_.gives_logits(query_, {0, spec.heads.keys, spec.heads.size});
}

Var CrossAttention::keys_and_values(Tape& tape, const Pass& pass) const {
  const Var& features = pass.context.features;
  if (pass.cache == nullptr) return key_value_.forward(tape, features);
  // The cache's features change only by growing.
  Tensor& kept = pass.cache->of_module[this];
  if (!kept.defined() || kept.rows() != features.value.rows())
    kept = key_value_.forward(tape, features).value;
  return Var(kept);
}

AsyncVar CrossAttention::forward(Tape& tape, const Pass& pass, const Var& x) const {
  const Var kv = keys_and_values(tape, pass);
  const Var q = query_.forward(tape, x);
  const std::vector<Span>& spans = pass.context.spans;
  pass.hooks->on_cross_attention(site_, {q.value, kv.value, spec_.heads, spec_.scale, spans});
  const ops::Qkv views = ops::qkv_views(q, kv, spec_.heads);
  const ops::AttentionOptions options{.causal = false, .scale = spec_.scale};
  pass.hooks->on_attention(tape, query_.weight, views, spans, options);
  const Var found = output_.forward(tape, ops::attention(tape, views, spans, options));
  return gate_ == nullptr ? found : ops::scale(tape, found, *gate_);
}

Cost CrossAttention::cost(const Workload& work) const {
  const Heads& heads = spec_.heads;
  const AttentionSite site{.part = work.part.empty() ? "cross-attention" : work.part,
                           .heads = heads,
                           .queries = work.length,
                           .keys = work.context_rows,
                           .options = {.causal = false, .scale = spec_.scale},
                           .layout = ops::QkvLayout::kCross};
  const double tokens = work.tokens();
  const double features = real(work.sequences * work.items_in_sequence * work.context_rows);
  const double own = work.bytes(spec_.width + 2 * heads.query_width());
  const double kv = features * work.bytes(heads.kv_width());
  return {.flops = query_.flops(tokens) + key_value_.flops(features) + output_.flops(tokens) +
                   4 * tokens * real(work.context_rows * heads.query_width()),
          .saved = work.if_backward(tokens * (own + 2 * kWord * real(heads.queries)) + kv),
          .scratch = attention_scratch(work, site) + work.half_tokens() * 2 * own + kv +
                     2 * features * work.bytes(spec_.width) + work.other_half_in_flight()};
}

}  // namespace moiety
