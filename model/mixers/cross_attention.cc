#include "model/mixers/cross_attention.h"

#include "runtime/ops/elementwise.h"
#include "runtime/ops/linear.h"

namespace moiety {

CrossAttention::CrossAttention(int64_t width, const Heads& heads, double temperature,
                               const Declarer& declare)
    : site_(declare.part_name()),
      heads_(heads),
      temperature_(static_cast<float>(temperature)),
      query_(declare.matrix("query", heads.query_width(), width)),
      key_value_(declare.matrix("key_value", 2 * heads.key_width(), width)),
      output_(declare.matrix("output", width, heads.query_width())) {}

Var CrossAttention::keys_and_values(Tape& tape, const Var& features) const {
  return ops::linear(tape, features, key_value_);
}

Var CrossAttention::forward(Tape& tape, const Var& x, const Var& kv, const std::vector<Span>& spans,
                            Observer* observer) const {
  const Var q = ops::linear(tape, x, query_);
  const float scale = ops::softmax_scale(heads_.size, temperature_);
  if (observer != nullptr) {
    observer->cross_attention(site_, {q.value, kv.value, heads_, scale, spans});
  }
  const ops::Attended found =
      ops::attention(tape, ops::qkv_views(q, kv, heads_), spans, {.causal = false, .scale = scale});
  return ops::linear(tape, found.out, output_);
}

GatedCrossAttention::GatedCrossAttention(const config::Model& model, int layer,
                                         const Declarer& declare)
    : layer_(layer),
      norm_(model, "norm", declare),
      attention_(model.width(), cross_heads_of(model), model.cross_attention().temperature(),
                 declare),
      gate_(declare.filled("gate", 1, model.cross_attention().initial_gate())) {}

Var GatedCrossAttention::keys_and_values(const Pass& pass) const {
  if (pass.cache == nullptr) return attention_.keys_and_values(pass.tape, pass.context.features);
  Tensor& kept = pass.cache->cross_layers[layer_];
  if (!kept.defined()) kept = attention_.keys_and_values(pass.tape, pass.context.features).value;
  return Var(kept);
}

void GatedCrossAttention::forward(const Pass& pass, ops::Residual& residual) const {
  const Var x = norm_.forward(pass.tape, residual, pass.kinds);
  const Var found =
      attention_.forward(pass.tape, x, keys_and_values(pass), pass.context.spans, pass.observer);
  residual.branch = ops::scale(pass.tape, found, gate_);
}

}  // namespace moiety
