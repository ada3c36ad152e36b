#pragma once

#include "model/media/encoder_block.h"
#include "model/media/stem.h"

namespace moiety {

// A transformer over the patches of an image or a clip. ViT, CLIP's vision tower and Whisper's
// encoder are all this.
class Encoder {
 public:
  Encoder(const MediaShape& shape, const Declarer& declare);

  // An item's rows are its class token, if there is one, and then its patches.
  Features forward(const MediaPass& pass, const MediaItems& items) const;

 private:
  Features embedded(Tape& tape, const ParameterStore& store, const MediaItems& items) const;
  EncoderPass begin_pass(const MediaPass& pass, const MediaItems& items,
                         const std::vector<Range>& rows) const;

  MediaShape shape_;
  std::string site_;
  int64_t first_parameter_;
  Stem stem_;
  const Parameter* class_token_ = nullptr;
  const Parameter* positions_ = nullptr;
  std::optional<Norm> input_norm_;
  std::deque<EncoderBlock> blocks_;
  std::optional<Norm> final_norm_;
  // Parameters up to the first block, then to the end of each, and then all.
  std::vector<int64_t> declared_;
};

}  // namespace moiety
