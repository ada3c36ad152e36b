// What becomes of a model's encoders, connectors and further heads in an export.
#pragma once

#include <nlohmann/json.hpp>

#include "model/config/media_shape.h"

namespace moiety {

// The decoder by itself, which gives the same outputs for text.
config::Model text_model_of(const config::Model& model);
// Whether the model has more than that.
bool has_more_than_text(const config::Model& model);

// The Hugging Face family that computes what the encoder does, or "". One that was spelled out may
// have the architecture of SigLIP or Whisper.
std::string exported_encoder_family(const MediaShape& shape);
// For such an encoder: its config.json, and its preprocessor_config.json.
nlohmann::json write_encoder_config(const MediaShape& shape);
nlohmann::json write_preprocessor_config(const MediaShape& shape);

// The settings that keep the model from being transformers' llava, if its decoder has a family.
std::vector<std::string> obstacles_to_llava(const config::Model& model);
// What llava multiplies image features by, around a text model of that family.
double llava_feature_scale(const config::Model& model, const std::string& family);
// Around the text of its decoder's config.json.
std::string write_llava_config(const config::Model& model, std::string_view text,
                               int32_t image_token);
nlohmann::json write_llava_processor(const config::Model& model, const std::string& image_token);

}  // namespace moiety
