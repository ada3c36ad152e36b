#pragma once

#include "model/blocks/block.h"
#include "model/media/stem.h"

namespace moiety {

// A transformer over the patches of an image or a clip. ViT, DINOv2, the vision towers of CLIP and
// SigLIP, and Whisper's encoder are all this.
class Encoder {
 public:
  Encoder(const MediaShape& shape, const Scope& scope);

  // An item's rows are its class token, if there is one, and then its patches.
  Features forward(Tape& tape, const Pass& pass, const MediaItems& items) const;
  Cost cost(const Workload& work) const;

  const MediaShape& shape() const { return shape_; }
  const std::string& site() const { return site_; }
  // Whether this step may change its weights.
  bool learns() const;

 private:
  Features embedded(Tape& tape, const Pass& pass, const MediaItems& items) const;

  MediaShape shape_;
  std::string site_;
  Stem stem_;
  const Parameter* class_token_ = nullptr;
  const Parameter* positions_ = nullptr;
  std::optional<Norm> input_norm_;
  std::deque<Block> blocks_;
  std::optional<Norm> final_norm_;
};

}  // namespace moiety
