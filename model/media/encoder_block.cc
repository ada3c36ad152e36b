#include "model/media/encoder_block.h"

#include "runtime/autograd/recompute.h"
#include "runtime/ops/elementwise.h"

namespace moiety {

EncoderBlock::EncoderBlock(const MediaShape& shape, int layer, bool reads_context,
                           const Declarer& declare)
    : heads_(shape.heads()),
      dropout_(shape.encoder().dropout()),
      layer_(layer),
      attention_norm_(shape.width(), shape.encoder().norm_epsilon(), "attention_norm", declare),
      qkv_(heads_.width(), shape.width(), declare.within("attention.qkv")),
      output_(shape.width(), heads_.query_width(), declare.within("attention.output")),
      feed_forward_norm_(shape.width(), shape.encoder().norm_epsilon(), "feed_forward_norm",
                         declare),
      up_(shape.encoder().inner_width(), shape.width(), declare.within("dense.up")),
      curve_(declare_curve(shape.encoder().activation(), 1, declare.within("dense"))),
      down_(shape.width(), shape.encoder().inner_width(), declare.within("dense.down")) {
  if (!reads_context) return;
  const Declarer cross = declare.within("cross_attention");
  cross_norm_.emplace(shape.width(), shape.encoder().norm_epsilon(), "norm", cross);
  cross_attention_.emplace(shape.width(), heads_, shape.model().cross_attention().temperature(),
                           cross);
}

Var EncoderBlock::dropped(Tape& tape, const EncoderPass& pass, const Var& x, int sublayer) const {
  if (!pass.dropout_keys.defined()) return x;
  return ops::dropout(tape, x, dropout_, pass.dropout_keys, 2 * layer_ + sublayer);
}

void EncoderBlock::forward(Tape& tape, const EncoderPass& pass, ops::Residual& residual) const {
  Var x = qkv_.forward(tape, attention_norm_.forward(tape, residual));
  x = ops::attention(tape, ops::qkv_views(x, heads_), pass.spans, {.causal = false}).out;
  residual.branch = dropped(tape, pass, output_.forward(tape, x), 0);
  if (cross_attention_) {
    x = cross_norm_->forward(tape, residual);
    const Var kv = cross_attention_->keys_and_values(tape, pass.context.features);
    residual.branch = cross_attention_->forward(tape, x, kv, pass.context.spans, pass.observer);
  }
  x = up_.forward(tape, feed_forward_norm_.forward(tape, residual));
  x = down_.forward(tape, ops::activate(tape, x, curve_, false));
  residual.branch = dropped(tape, pass, x, 1);
}

void EncoderBlock::forward_recomputed(Tape& tape, const EncoderPass& pass,
                                      ops::Residual& residual) const {
  const Section section = [this, pass](Tape& inner, const std::vector<Var>& inputs, bool) {
    ops::Residual stream{inputs.front()};
    forward(inner, pass, stream);
    return std::vector{total_of(inner, stream)};
  };
  residual = {recomputed(tape, {total_of(tape, residual)}, section).front()};
}

}  // namespace moiety
