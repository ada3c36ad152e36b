#include "model/config/media_shape.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "runtime/base/error.h"

namespace moiety {
namespace {

// Whether there is anything more to resolve.
bool is_turned_on(const auto& medium, const std::string& field) {
  if (!medium.has_fusion() && medium.ByteSizeLong() > 0) {
    refuse(field, " has settings, but no ", field, ".fusion: NATIVE, EARLY, QUERY or GATED");
  }
  return medium.fusion() != config::OFF;
}

void resolve_encoder(config::Encoder& encoder, const std::string& field) {
  if (!encoder.has_head_size()) {
    if (encoder.width() % encoder.heads() != 0) {
      refuse(field, ".heads (", encoder.heads(), ") must divide ", field, ".width (",
             encoder.width(), "), unless ", field, ".head_size is set");
    }
    encoder.set_head_size(encoder.width() / encoder.heads());
  }
  if (!encoder.has_inner_width()) encoder.set_inner_width(4 * encoder.width());
}

// In how many ways its features start at 0, before any gate.
int zeros_at_start(const MediaShape& shape) {
  const bool scaled_away = shape.connector().has_scale() && shape.connector().scale() == 0;
  return (scaled_away ? 1 : 0) + (shape.encoder().zero_last_layer() ? 1 : 0);
}

// A shut gate protects a pretrained decoder, but nothing behind it learns until it has opened.
void resolve_cross_attention(config::Model& model) {
  const bool starts_at_zero = std::ranges::any_of(kMedia, [&](Modality modality) {
    const MediaShape shape(model, modality);
    return shape.fusion() == config::GATED && zeros_at_start(shape) > 0;
  });
  config::CrossAttention& cross = *model.mutable_cross_attention();
  if (!cross.has_heads()) cross.set_heads(model.attention().heads());
  if (!cross.has_head_size()) cross.set_head_size(model.attention().head_size());
  if (!cross.has_initial_gate())
    cross.set_initial_gate(model.pretrained().empty() || starts_at_zero ? 1 : 0);
}

void check_tower(const MediaShape& shape, const std::string& field) {
  const config::Model& model = shape.model();
  const std::string& family = shape.encoder().family();
  if (!family.empty() &&
      (shape.is_image() ? std::ranges::count(kVisionFamilies, family) == 0 : family != "whisper")) {
    refuse(field, ".encoder must be of the family ",
           shape.is_image() ? "vit, clip, siglip or dinov2" : "whisper", ", not ", family);
  }
  if (!family.empty() && shape.encoder().stem() == shape.is_image()) {
    refuse(field, ".encoder.stem cannot be changed in an encoder of the family ", family);
  }
  if (!family.empty() && shape.fusion() == config::NATIVE) {
    refuse(field, ".encoder is a pretrained one, but NATIVE fusion has no encoder");
  }
  if (shape.connector().marker_token() >= model.vocabulary()) {
    refuse(field, ".connector.marker_token is ", shape.connector().marker_token(),
           ", but the ids are 0 to ", model.vocabulary() - 1);
  }
  const bool gated_away =
      shape.fusion() == config::GATED && model.cross_attention().initial_gate() == 0;
  if (zeros_at_start(shape) + (gated_away ? 1 : 0) > 1) {
    refuse("only one of ", field, ".encoder.zero_last_layer, ", field,
           ".connector.scale and model.cross_attention.initial_gate may start the features at 0: "
           "with two, neither gets a gradient");
  }
}

void resolve_per_channel(google::protobuf::RepeatedField<double>& values, int channels,
                         const char* field) {
  if (values.size() > 1 && values.size() != channels) {
    refuse(field, " has ", values.size(), " values, but model.image.channels is ", channels);
  }
  const double value = values.empty() ? 0.5 : values.Get(0);
  while (values.size() < channels) values.Add(value);
}

void resolve_image(config::Image& image) {
  if (image.channels() == 2) refuse("model.image.channels must be 1 or 3, not 2");
  // A published SigLIP ignores the last 6 of its 384 pixels.
  if (image.size() % image.patch() != 0 &&
      (image.encoder().family() != "siglip" || image.size() < image.patch())) {
    refuse("model.image.patch (", image.patch(), ") must divide model.image.size (", image.size(),
           ")");
  }
  if (image.encoder().stem() &&
      (image.patch() < 2 || !std::has_single_bit(static_cast<unsigned>(image.patch())))) {
    refuse(
        "model.image.encoder.stem halves the image again and again, so model.image.patch must "
        "be 2, 4, 8 or a higher power of two, not ",
        image.patch());
  }
  const int pooled = image.connector().pool_to();
  if (const int64_t side = std::lround(std::sqrt(pooled)); side * side != pooled) {
    refuse("model.image.connector.pool_to must be a square, such as 16, not ", pooled);
  }
  resolve_per_channel(*image.mutable_mean(), image.channels(), "model.image.mean");
  resolve_per_channel(*image.mutable_deviation(), image.channels(), "model.image.deviation");
  resolve_encoder(*image.mutable_encoder(), "model.image.encoder");
}

void resolve_audio(config::Audio& audio) {
  if (audio.window() % 2 != 0) refuse("model.audio.window must be even, not ", audio.window());
  if (!audio.has_pad()) audio.set_pad(audio.encoder().family() == "whisper");
  resolve_encoder(*audio.mutable_encoder(), "model.audio.encoder");
}

}  // namespace

int64_t MediaShape::patch_width() const {
  const config::Image& image = model_->image();
  return is_image() ? int64_t{image.patch()} * image.patch() * image.channels()
                    : int64_t{model_->audio().patch()} * model_->audio().bins();
}

int64_t MediaShape::patches(int64_t frames) const {
  if (is_image()) return side() * side();
  const config::Audio& audio = model_->audio();
  return divide_up(audio.pad() ? audio.max_frames() : frames, audio.patch());
}

int64_t MediaShape::visible_patches(int64_t frames) const {
  const bool masks = !is_image() && model_->audio().mask_padding();
  return masks ? divide_up(frames, model_->audio().patch()) : patches(frames);
}

int64_t MediaShape::pooled_patches(int64_t frames) const {
  const int64_t most = connector().pool_to();
  return most == 0 ? visible_patches(frames) : smaller(most, visible_patches(frames));
}

int64_t MediaShape::features(int64_t frames) const {
  return fusion() == config::QUERY ? connector().queries() : pooled_patches(frames);
}

int64_t MediaShape::rows(int64_t frames) const {
  return fusion() == config::GATED ? 1 : features(frames);
}

void resolve_media(config::Model& model) {
  if (is_turned_on(model.image(), "model.image")) resolve_image(*model.mutable_image());
  if (is_turned_on(model.audio(), "model.audio")) resolve_audio(*model.mutable_audio());
  if (has_gated_fusion(model)) resolve_cross_attention(model);
  for (const Modality modality : kMedia) {
    const MediaShape shape(model, modality);
    if (shape.enabled()) check_tower(shape, concat("model.", name_of(modality)));
  }
}

}  // namespace moiety
