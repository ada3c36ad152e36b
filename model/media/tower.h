#pragma once

#include "model/media/connector.h"
#include "model/media/encoder.h"

namespace moiety {

// All that the items of one modality pass on their way to the decoder.
class Tower {
 public:
  Tower(const MediaShape& shape, const Declarer& declare) : shape_(shape) {
    const int64_t first_parameter = declare.count();
    if (shape.fusion() != config::NATIVE) encoder_.emplace(shape, declare.within("encoder"));
    connector_.emplace(shape, first_parameter, declare.within("connector"));
  }

  const MediaShape& shape() const { return shape_; }

  // Without an encoder, the patches themselves.
  Features encode(const MediaPass& pass, const MediaItems& items) const {
    if (encoder_) return encoder_->forward(pass, items);
    std::vector<int64_t> sizes;
    for (const MediaItem* item : items) sizes.push_back(shape_.patches(item->sounding_frames));
    return {Var(input_windows(pass.store, shape_, items, patch_window(shape_))), laid_out(sizes)};
  }

  Features forward(const MediaPass& pass, const MediaItems& items) const {
    return connector_->forward(pass, items, encode(pass, items));
  }

 private:
  MediaShape shape_;
  std::optional<Encoder> encoder_;
  std::optional<Connector> connector_;
};

}  // namespace moiety
