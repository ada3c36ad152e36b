// Hugging Face's ViT, CLIP vision tower and Whisper encoder, as ours.
#pragma once

#include <filesystem>

#include "model/config/media_shape.h"
#include "model/hf/tensors.h"

namespace moiety {

// Which of an image's settings are decided elsewhere, so that its processor has no say in them.
struct ImageChoices {
  bool size = false;
  bool resize = false;
};

// From the folder's config.json and its processor's settings. The result has settings for either
// images or audio, and no fusion. What moiety does not implement is refused by name.
config::Model read_hf_encoder(const std::filesystem::path& folder, ImageChoices chosen);

// All parameters of an encoder. Both our keys and their names lack the prefix of the model that the
// encoder is a part of.
std::vector<HfPiece> hf_encoder_pieces(const MediaShape& shape);

}  // namespace moiety
