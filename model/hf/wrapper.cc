#include "model/hf/wrapper.h"

#include "model/hf/family.h"

namespace moiety {
namespace {

using nlohmann::json;

constexpr std::array kTokenKeys{"bos_token_id", "eos_token_id", "pad_token_id"};

HfWrapper qwen3_vl_moe() {
  return {.name = "qwen3_vl_moe",
          .family = "qwen3_moe",
          .defaults = R"({
        "num_attention_heads": 16, "num_key_value_heads": 16, "rope_theta": 5e5, "num_experts": 60,
        "num_experts_per_tok": 4, "moe_intermediate_size": 1408, "intermediate_size": 5632,
        "max_position_embeddings": 128000})"_json,
          .fixed = R"({"norm_topk_prob": true, "use_sliding_window": false})"_json,
          .prefixes = {{"model.", {"model.language_model."}}},
          .towers = {"model.visual."},
          .tensors = {{"experts.up", "mlp.experts.gate_up_proj", {}, HfLayout::kEitherWay},
                      {"experts.down", "mlp.experts.down_proj", {}, HfLayout::kEitherWay}}};
}

HfWrapper qwen3_5_moe() {
  return {.name = "qwen3_5_moe",
          .family = "qwen3_5_moe_text",
          .prefixes = {{"model.", {"model.language_model."}}},
          .towers = {"model.visual."}};
}

HfWrapper gemma4() {
  return {.name = "gemma4",
          .family = "gemma4_text",
          .ties_by_default = true,
          .prefixes = {{"model.", {"model.language_model."}}},
          .towers = {"model.vision_tower.", "model.embed_vision.", "model.audio_tower.",
                     "model.embed_audio."}};
}

HfWrapper kimi_k25() {
  return {
      .name = "kimi_k25",
      .family = "deepseek_v3",
      .ties_by_default = true,
      .prefixes = {{"model.layers.",
                    {"language_model.model.layers.", "language_model.model.blocks.",
                     "model.language_model.layers."}},
                   {"model.", {"language_model.model.", "model.language_model."}},
                   {"lm_head.", {"language_model.lm_head.", "lm_head."}}},
      .towers = {"vision_tower.", "mm_projector.", "model.vision_tower.", "model.mm_projector."}};
}

HfWrapper llava() {
  return {.name = "llava",
          .family = "llama",
          .prefixes = {{"model.",
                        {"language_model.model.", "model.language_model.", "language_model."}},
                       {"backbone.", {"language_model.backbone."}},
                       {"lm_head.", {"language_model.lm_head.", "lm_head."}}},
          .towers = {"vision_tower.", "multi_modal_projector.", "model.vision_tower.",
                     "model.multi_modal_projector."},
          .has_our_tower = true};
}

// Text has one position for all of M-RoPE's sections, so only images need these keys.
void keep_mrope(const json& before, json& after) {
  for (const char* key : {"rope_parameters", "rope_scaling"}) {
    const json rope = before.value(key, json());
    for (const auto& [part, value] : rope.items()) {
      if (part.starts_with("mrope")) after["rope_parameters"][part] = value;
    }
  }
  if (before.contains("rope_scaling") || after.contains("rope_scaling"))
    after["rope_scaling"] = after["rope_parameters"];
}

}  // namespace

std::span<const HfWrapper> hf_wrappers() {
  static const std::vector<HfWrapper> wrappers{qwen3_vl_moe(), kimi_k25(), qwen3_5_moe(), gemma4(),
                                               llava()};
  return wrappers;
}

const HfWrapper* find_hf_wrapper(const json& config) {
  for (const HfWrapper& wrapper : hf_wrappers()) {
    if (config.value("model_type", json()) == wrapper.name) return &wrapper;
  }
  return nullptr;
}

json unwrap_config(const json& config, const std::string& name) {
  const HfWrapper* wrapper = find_hf_wrapper(config);
  if (wrapper == nullptr) return config;
  json text = config.value("text_config", json());
  if (!text.is_object()) refuse(name, " has no text_config");
  const auto type = HfSettings{name, text}.get_or<std::string>("model_type", wrapper->family);
  if (!wrapper->has_our_tower && type != concat(wrapper->name, "_text") &&
      find_hf_family(type) != find_hf_family(wrapper->family)) {
    refuse(name, ": the text model of ", wrapper->name, " cannot be ", type);
  }
  for (const auto& [key, value] : wrapper->defaults.items()) text.emplace(key, value);
  for (const auto& [key, value] : wrapper->fixed.items()) text[key] = value;
  for (const char* key : kTokenKeys) {
    if (config.contains(key)) text.emplace(key, config[key]);
  }
  // The head belongs to the outer model.
  if (wrapper->has_our_tower) {
    text.erase("logits_scaling");
    text.erase("final_logit_softcapping");
  }
  if (!wrapper->has_our_tower || text.value("tie_word_embeddings", json()) != true)
    text["tie_word_embeddings"] =
        config.value("tie_word_embeddings", json(wrapper->ties_by_default));
  text["model_type"] = wrapper->has_our_tower ? type : wrapper->family;
  return text;
}

std::string wrap_config(std::string_view outer, std::string_view plain) {
  json file = json::parse(outer);
  json written = json::parse(plain);
  written.erase("model_type");
  written.erase("architectures");
  for (const char* key : {"dtype", "torch_dtype", "tie_word_embeddings"}) file[key] = written[key];
  for (const char* key : kTokenKeys) {
    if (file.contains(key)) file[key] = written[key];
  }
  file.erase("quantization_config");
  json& text = file["text_config"];
  keep_mrope(text, written);
  text.update(written);
  text.erase("quantization_config");
  return file.dump(2) + "\n";
}

}  // namespace moiety
