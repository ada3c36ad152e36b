#pragma once

#include "model/media/connector.h"
#include "model/media/feature_cache.h"

namespace moiety {

// All that the items of one modality pass on their way to the decoder.
class Tower {
 public:
  Tower(const MediaShape& shape, const Scope& scope)
      : shape_(shape),
        encoder_(shape.fusion() == config::NATIVE
                     ? nullptr
                     : std::make_unique<Encoder>(shape, scope.within("encoder"))),
        connector_(shape, scope.within("connector")) {}

  const MediaShape& shape() const { return shape_; }

  // Without an encoder, the patches themselves.
  Features encode(Tape& tape, const Pass& pass, const MediaItems& items) const {
    if (encoder_ && pass.features != nullptr)
      return pass.features->encode(tape, pass, *encoder_, items);
    if (encoder_) return encoder_->forward(tape, pass, items);
    std::vector<int64_t> sizes;
    for (const MediaItem* item : items) sizes.push_back(shape_.patches(item->sounding_frames));
    return {Var(input_windows(*pass.store, shape_, items, patch_window(shape_)), false),
            laid_out(sizes)};
  }

  Features forward(Tape& tape, const Pass& pass, const MediaItems& items) const {
    return connector_.forward(tape, pass, items, encode(tape, pass, items));
  }

  // If each clip is as long as it may be, and nothing is frozen.
  Cost cost(const Workload& work) const {
    return (encoder_ ? encoder_->cost(work) : Cost()).then(connector_.cost(work));
  }

 private:
  MediaShape shape_;
  std::unique_ptr<Encoder> encoder_;
  Connector connector_;
};

}  // namespace moiety
