#include "model/hf/media_export.h"

#include "model/hf/encoder.h"

namespace moiety {
namespace {

using nlohmann::json;

json vision_config(const MediaShape& shape, const std::string& family) {
  const config::Encoder& encoder = shape.encoder();
  const config::Image& image = shape.model().image();
  json file{{"hidden_size", encoder.width()},
            {"num_hidden_layers", encoder.layers()},
            {"num_attention_heads", encoder.heads()},
            {"intermediate_size", encoder.inner_width()},
            {"hidden_act", hf_activation_name(encoder.activation())},
            {"layer_norm_eps", encoder.norm_epsilon()},
            {"image_size", image.size()},
            {"patch_size", image.patch()},
            {"num_channels", image.channels()}};
  const auto call_it = [&](const char* type, const char* architecture) {
    file.update({{"model_type", type}, {"architectures", json::array({architecture})}});
  };
  if (family == "vit") call_it("vit", "ViTModel");
  if (family == "clip") call_it("clip_vision_model", "CLIPVisionModel");
  if (family == "siglip") {
    call_it("siglip_vision_model", "SiglipVisionModel");
    file["vision_use_head"] = false;
  }
  if (family == "dinov2") {
    call_it("dinov2", "Dinov2Model");
    file.update(
        {{"mlp_ratio", encoder.inner_width() / encoder.width()}, {"use_mask_token", false}});
    file.erase("intermediate_size");
  }
  return file;
}

const char* feature_strategy(const MediaShape& shape) {
  return shape.class_tokens() > 0 ? "default" : "full";
}

}  // namespace

config::Model text_model_of(const config::Model& model) {
  config::Model text = model;
  text.clear_image();
  text.clear_audio();
  text.clear_cross_attention();
  text.clear_heads();
  text.mutable_heads()->set_language(model.heads().language());
  return text;
}

bool has_more_than_text(const config::Model& model) {
  const config::OutputHeads& heads = model.heads();
  return takes_media(model) || heads.classes() + heads.actions() + heads.contrastive_width() > 0;
}

std::string exported_encoder_family(const MediaShape& shape) {
  const config::Encoder& encoder = shape.encoder();
  if (!shape.enabled() || shape.fusion() == config::NATIVE || encoder.layers() == 0 ||
      encoder.heads() * encoder.head_size() != encoder.width() ||
      hf_activation_name(encoder.activation()).empty() ||
      (encoder.family() == "dinov2" && encoder.inner_width() % encoder.width() != 0)) {
    return "";
  }
  if (shape.is_image())
    return encoder.stem() ? "" : encoder.family().empty() ? "siglip" : encoder.family();
  const bool is_whisper = encoder.stem() && shape.model().audio().patch() == 2 &&
                          shape.most_frames() % 2 == 0 && encoder.norm_epsilon() == 1e-5 &&
                          encoder.final_norm();
  return is_whisper ? "whisper" : "";
}

json write_encoder_config(const MediaShape& shape) {
  if (shape.is_image()) return vision_config(shape, exported_encoder_family(shape));
  const config::Encoder& encoder = shape.encoder();
  return {{"model_type", "whisper"},
          {"d_model", encoder.width()},
          {"encoder_layers", encoder.layers()},
          {"encoder_attention_heads", encoder.heads()},
          {"encoder_ffn_dim", encoder.inner_width()},
          {"activation_function", hf_activation_name(encoder.activation())},
          {"num_mel_bins", shape.model().audio().bins()},
          {"max_source_positions", shape.most_frames() / 2}};
}

json write_preprocessor_config(const MediaShape& shape) {
  if (!shape.is_image()) {
    const config::Audio& audio = shape.model().audio();
    return {{"feature_extractor_type", "WhisperFeatureExtractor"},
            {"feature_size", audio.bins()},
            {"sampling_rate", audio.rate()},
            {"n_fft", audio.window()},
            {"hop_length", audio.hop()},
            {"chunk_length", divide_up(shape.most_frames() * audio.hop(), audio.rate())}};
  }
  const config::Image& image = shape.model().image();
  const auto square = [](int64_t side) { return json{{"height", side}, {"width", side}}; };
  const int64_t resized = std::lround(image.size() / image.central_share());
  const bool crops = image.resize() == config::Image::CROP;
  const auto filter = image.has_filter() ? image.filter()
                      : crops            ? config::Image::BICUBIC
                                         : config::Image::BILINEAR;
  return {{"image_processor_type", "CLIPImageProcessor"},
          {"do_convert_rgb", image.channels() == 3},
          {"size", crops ? json{{"shortest_edge", resized}} : square(resized)},
          {"resample", std::ranges::find(kFiltersOfPillow, filter) - kFiltersOfPillow.begin()},
          {"do_center_crop", true},
          {"crop_size", square(image.size())},
          {"image_mean", image.mean()},
          {"image_std", image.deviation()}};
}

std::vector<std::string> obstacles_to_llava(const config::Model& model) {
  const MediaShape shape(model, Modality::kImage);
  if (shape.fusion() != config::EARLY)
    return {"model.image.fusion=" + config::Fusion_Name(shape.fusion())};
  std::vector<std::string> obstacles;
  for (const auto& [holds, setting] :
       {std::pair(exported_encoder_family(shape).empty(), "an encoder that transformers lacks"),
        {shape.has_final_norm(), "model.image.encoder.final_norm=true"},
        {shape.connector().norm(), "model.image.connector.norm=true"},
        {shape.pooled_patches(0) < shape.patches(0), "model.image.connector.pool_to"},
        {model.logit_cap() > 0, "model.logit_cap"},
        {model.audio().fusion() != config::OFF, "audio"}}) {
    if (holds) obstacles.emplace_back(setting);
  }
  return obstacles;
}

// Granite scales whatever embeddings it is given, where Gemma scales what it looks up.
double llava_feature_scale(const config::Model& model, const std::string& family) {
  return family.starts_with("granite") ? model.embedding_scale() : 1;
}

std::string write_llava_config(const config::Model& model, std::string_view text,
                               int32_t image_token) {
  const MediaShape shape(model, Modality::kImage);
  const json decoder = json::parse(text);
  const json file{
      {"model_type", "llava"},
      {"architectures", json::array({"LlavaForConditionalGeneration"})},
      {"dtype", decoder["dtype"]},
      {"tie_word_embeddings", decoder.value("tie_word_embeddings", json(false))},
      {"image_token_index", image_token},
      {"image_seq_length", shape.patches(0)},
      {"projector_hidden_act", shape.connector().projector_layers() == 2 ? "gelu" : "linear"},
      {"vision_feature_layer", -1},
      {"vision_feature_select_strategy", feature_strategy(shape)},
      {"vision_config", write_encoder_config(shape)},
      {"text_config", decoder}};
  return file.dump(2) + "\n";
}

json write_llava_processor(const config::Model& model, const std::string& image_token) {
  const MediaShape shape(model, Modality::kImage);
  return {{"processor_class", "LlavaProcessor"},
          {"image_token", image_token},
          {"patch_size", model.image().patch()},
          {"num_additional_image_tokens", shape.class_tokens()},
          {"vision_feature_select_strategy", feature_strategy(shape)}};
}

}  // namespace moiety
