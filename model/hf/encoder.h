// Hugging Face's ViT, CLIP vision tower and Whisper encoder, as ours.
#pragma once

#include <filesystem>
#include <map>

#include "model/config/media_shape.h"
#include "runtime/core/tensor.h"

namespace moiety {

// Which of an image's settings are decided elsewhere, so that its processor has no say in them.
struct ImageChoices {
  bool size = false;
  bool resize = false;
};

// From the folder's config.json and its processor's settings. The result has settings for either
// images or audio, and no fusion. What moiety does not implement is refused by name.
config::Model read_hf_encoder(const std::filesystem::path& folder, ImageChoices chosen);

// Some consecutive elements of one of our parameters.
struct HfEncoderTensor {
  enum class Kind : uint8_t {
    kPlain,
    kKernel,  // of a convolution: there the channels come before the taps, and here after
    kLine,    // positions in time, of which the file may have more
    kGrid,    // a class token's position and then a square of them, of any side in the file
  };

  std::string name;  // empty if the family lacks it, and zeros will do
  Shape shape;
  Kind kind = Kind::kPlain;
};

// For each of our parameters, the tensors that lie end to end in it. Their names lack the prefix of
// the model that the encoder is a part of.
using HfEncoderTensors = std::map<std::string, std::vector<HfEncoderTensor>>;
HfEncoderTensors hf_encoder_tensors(const MediaShape& shape);

}  // namespace moiety
