// Hugging Face's encoders of images and audio, as ours.
#pragma once

#include <filesystem>

#include "model/config/media_shape.h"
#include "model/hf/settings.h"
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

// What a llava's config.json says of how its images reach the decoder, but not its encoder's sizes.
config::Image read_llava_fusion(const HfSettings& settings);
inline std::string llava_projector_name(int layer, const char* kind) {
  return concat("multi_modal_projector.linear_", layer + 1, ".", kind);
}

// Empty if transformers has no such activation.
std::string hf_activation_name(config::Activation activation);
// By their numbers there.
inline constexpr std::array kFiltersOfPillow{config::Image::NEAREST, config::Image::LANCZOS,
                                             config::Image::BILINEAR, config::Image::BICUBIC};

// Where an element of our convolution's weight lies in theirs, whose shape this is.
inline int64_t place_in_kernel(int64_t ours, const Shape& shape) {
  const int64_t row = element_count(shape) / shape[0];
  const int64_t column = ours % row;
  return ours - column + column % shape[1] * (row / shape[1]) + column / shape[1];
}

// All parameters of an encoder, as that family has them. Both our keys and their names lack the
// prefix of the model that the encoder is a part of.
std::vector<HfPiece> hf_encoder_pieces(const MediaShape& shape, const std::string& family);

}  // namespace moiety
