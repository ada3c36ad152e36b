// What a model takes as an image or a clip, and how much room that needs in a sequence.
#pragma once

#include <array>

#include "model/batch.h"
#include "model/config/architecture.pb.h"
#include "runtime/base/attention_shape.h"

namespace moiety {

inline constexpr std::array kMedia{Modality::kImage, Modality::kAudio};
inline constexpr std::array kVisionFamilies{"vit", "clip", "siglip", "dinov2"};

// A view of the settings that images and audio have in common, in a resolved architecture. Their
// input formats are in `model.image()`, whose mean and deviation have a value for each channel, and
// in `model.audio()`.
class MediaShape {
 public:
  MediaShape(const config::Model& model, Modality modality) : model_(&model), modality_(modality) {}

  const config::Model& model() const { return *model_; }
  Modality modality() const { return modality_; }
  bool is_image() const { return modality_ == Modality::kImage; }
  config::Fusion fusion() const {
    return is_image() ? model_->image().fusion() : model_->audio().fusion();
  }
  bool enabled() const { return fusion() != config::OFF; }
  const config::Encoder& encoder() const {
    return is_image() ? model_->image().encoder() : model_->audio().encoder();
  }
  const config::Connector& connector() const {
    return is_image() ? model_->image().connector() : model_->audio().connector();
  }

  // Of a feature, before the projector.
  int64_t width() const { return fusion() == config::NATIVE ? patch_width() : encoder().width(); }
  Heads heads() const { return {encoder().heads(), encoder().heads(), encoder().head_size()}; }
  // Published vision transformers, but for SigLIP, put one before an image's patches.
  int64_t class_tokens() const {
    return is_image() && !encoder().family().empty() && encoder().family() != "siglip" ? 1 : 0;
  }
  // CLIP norms its input, and of its output only what it pools.
  bool has_final_norm() const { return encoder().final_norm() && encoder().family() != "clip"; }

  // The values of one patch.
  int64_t patch_width() const;
  // Patches along the side of an image.
  int64_t side() const { return model_->image().size() / model_->image().patch(); }

  int64_t most_frames() const { return model_->audio().max_frames(); }
  // These count for one item. `frames` are a clip's own, without padding; images ignore them.
  int64_t patches(int64_t frames) const;          // that the encoder reads
  int64_t visible_patches(int64_t frames) const;  // those less any masked padding
  int64_t pooled_patches(int64_t frames) const;
  int64_t features(int64_t frames) const;  // that reach the decoder
  int64_t rows(int64_t frames) const;      // that the item takes in its sequence

  // Of those rows. The one row of gated fusion is a token of text that marks the place.
  Modality modality_of_rows() const {
    return fusion() == config::GATED ? Modality::kText : modality_;
  }

 private:
  const config::Model* model_;
  Modality modality_;
};

inline bool takes_media(const config::Model& model) {
  return model.image().fusion() != config::OFF || model.audio().fusion() != config::OFF;
}

inline bool has_gated_fusion(const config::Model& model) {
  return model.image().fusion() == config::GATED || model.audio().fusion() == config::GATED;
}

// Fills in the settings of images, audio and cross-attention that follow from others, and refuses
// impossible ones.
void resolve_media(config::Model& model);

}  // namespace moiety
