#pragma once

#include "model/media/encoder_block.h"
#include "model/media/media_pass.h"

namespace moiety {

// From an encoder's features, or bare patches, to what the decoder gets: a norm, pooling, learned
// queries, a projector and a scale, of which only the projector is always there.
class Connector {
 public:
  // The tower's parameters begin at `first_parameter`.
  Connector(const MediaShape& shape, int64_t first_parameter, const Declarer& declare);

  Features forward(const MediaPass& pass, const MediaItems& items, Features features) const;

 private:
  Features pooled(Tape& tape, const MediaItems& items, const Features& features) const;
  Features queried(Tape& tape, const MediaPass& pass, const Features& features) const;

  MediaShape shape_;
  std::optional<Norm> norm_;
  const Parameter* queries_ = nullptr;
  std::deque<EncoderBlock> query_blocks_;
  std::optional<Norm> query_norm_;
  std::deque<Affine> projector_;
  const Parameter* scale_ = nullptr;
  Range before_projector_, all_;  // parameters of the tower
};

}  // namespace moiety
