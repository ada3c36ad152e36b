#pragma once

#include "model/blocks/block.h"
#include "model/media/features.h"

namespace moiety {

// From an encoder's features, or bare patches, to what the decoder gets: a norm, pooling, learned
// queries, a projector and a scale, of which only the projector is always there.
class Connector {
 public:
  Connector(const MediaShape& shape, const Scope& scope);

  Features forward(Tape& tape, const Pass& pass, const MediaItems& items, Features features) const;
  Cost cost(const Workload& work) const;

 private:
  Features pooled(Tape& tape, const MediaItems& items, const Features& features) const;
  Features queried(Tape& tape, const Pass& pass, const Features& features) const;

  MediaShape shape_;
  std::optional<Norm> norm_;
  const Parameter* queries_ = nullptr;
  std::deque<Block> query_blocks_;
  std::optional<Norm> query_norm_;
  std::deque<Linear> projector_;
  const Parameter* scale_ = nullptr;
};

}  // namespace moiety
