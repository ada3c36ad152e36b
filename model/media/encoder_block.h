#pragma once

#include "model/config/media_shape.h"
#include "model/mixers/cross_attention.h"
#include "model/nn/activation.h"
#include "model/nn/linear.h"

namespace moiety {

// What the blocks of an encoder share in one pass.
struct EncoderPass {
  std::vector<Span> spans;
  Tensor dropout_keys = {};   // undefined if nothing is dropped
  MediaContext context = {};  // for blocks of learned queries
  Observer* observer = nullptr;
};

// A pre-norm transformer block in which all rows of an item see each other.
class EncoderBlock {
 public:
  // With `reads_context`, it also attends to the pass's context.
  EncoderBlock(const MediaShape& shape, int layer, bool reads_context, const Declarer& declare);

  void forward(Tape& tape, const EncoderPass& pass, ops::Residual& residual) const;
  // The same, but it keeps only its input, and runs again in backward.
  void forward_recomputed(Tape& tape, const EncoderPass& pass, ops::Residual& residual) const;

 private:
  Var dropped(Tape& tape, const EncoderPass& pass, const Var& x, int sublayer) const;

  Heads heads_;
  double dropout_;
  int layer_;
  Norm attention_norm_;
  Affine qkv_, output_;
  std::optional<Norm> cross_norm_;
  std::optional<CrossAttention> cross_attention_;
  Norm feed_forward_norm_;
  Affine up_;
  ops::Activation curve_;
  Affine down_;
};

}  // namespace moiety
