#include "model/config/attention.h"
#include "model/hf/family.h"

namespace moiety {
namespace {

using nlohmann::json;

void refuse_what_small_gemmas_have(const HfSettings& settings) {
  if (!settings.get<bool>("enable_moe_block"))
    refuse(settings.name, " is a Gemma 4 without experts, and moiety reads only those with them");
  for (const char* key : {"hidden_size_per_layer_input", "num_kv_shared_layers"}) {
    if (settings.get_or(key, 0) != 0) settings.refuse_value(key);
  }
  if (settings.get<std::string>("hidden_activation") != "gelu_pytorch_tanh")
    settings.refuse_value("hidden_activation");
  if (settings.get_or<std::string>("use_bidirectional_attention", "") == "all")
    settings.refuse_value("use_bidirectional_attention");
}

HfSettings part_of(const HfSettings& settings, const char* key, const std::string& part) {
  const json& all = settings.values[key];
  if (!all.is_object() || !all.value(part, json()).is_object()) settings.refuse_value(key);
  return {settings.name, all[part]};
}

// transformers 5 saves these for each layer, under its number.
void normalize_gemma(HfSettings& settings) {
  refuse_what_small_gemmas_have(settings);
  json& values = settings.values;
  if (settings.has("per_layer_config")) {
    const json& layers = values["per_layer_config"];
    if (!layers.is_object() || !std::ranges::all_of(layers, [&](const json& each) {
          return each.is_object() && each == layers.front();
        }))
      settings.refuse_value("per_layer_config");
    const json own = layers.empty() ? json::object() : layers.front();
    values["global_head_dim"] = own.value("head_dim", values["head_dim"]);
    values["num_global_key_value_heads"] = own.value("num_key_value_heads", json());
  } else if (!settings.get<bool>("attention_k_eq_v")) {
    values["num_global_key_value_heads"] = nullptr;
  }
  values["rope_of_layers"] = values["rope_parameters"];
  values["rope_parameters"] = nullptr;
  values["shared_expert_intermediate_size"] = values["intermediate_size"];
}

void read_gemma(const HfSettings& settings, config::Model& model) {
  config::Attention& attention = *model.mutable_attention();
  model.set_embedding_scale(std::sqrt(model.width()));
  model.mutable_experts()->set_shared_width(settings.get<int>("intermediate_size"));
  if (window_of(model, model.layers() - 1) > 0) attention.add_full_layers(model.layers() - 1);
  const HfSettings near = part_of(settings, "rope_of_layers", "sliding_attention");
  const HfSettings far = part_of(settings, "rope_of_layers", "full_attention");
  if (near.get<std::string>("rope_type") != "default") near.refuse_value("rope_type");
  if (far.get<std::string>("rope_type") != "proportional") far.refuse_value("rope_type");
  if (far.get_or("factor", 1.0) != 1) far.refuse_value("factor");
  attention.set_rope_theta(near.get<double>("rope_theta"));
  attention.mutable_full()->set_rope_theta(far.get<double>("rope_theta"));
  attention.mutable_full()->set_turning_share(far.get_or("partial_rotary_factor", 1.0));
}

void write_gemma(const config::Model& model, json& file) {
  const config::FullAttention& full = model.attention().full();
  const Heads heads = heads_of(model, model.layers() - 1);
  file["intermediate_size"] = model.experts().shared_width();
  file["global_head_dim"] = heads.size;
  file["num_global_key_value_heads"] = heads.keys;
  file["rope_parameters"] = {
      {"sliding_attention",
       {{"rope_type", "default"}, {"rope_theta", model.attention().rope_theta()}}},
      {"full_attention",
       {{"rope_type", "proportional"},
        {"partial_rotary_factor", full.turning_share()},
        {"rope_theta",
         full.has_rope_theta() ? full.rope_theta() : model.attention().rope_theta()}}}};
  file["enable_moe_block"] = true;
  file["hidden_size_per_layer_input"] = 0;
  if (model.logit_cap() == 0) file["final_logit_softcapping"] = nullptr;
  if (file["sliding_window"].is_null()) file["sliding_window"] = 512;
  for (const char* key : {"hidden_act", "rope_theta", "rope_scaling", "per_layer_config"})
    file.erase(key);
}

}  // namespace
}  // namespace moiety

moiety::HfFamily moiety::hf::gemma4_text() {
  return {.architecture = "Gemma4ForCausalLM",
          .settings = R"({
        "vocab_size": 262144, "hidden_size": 2304, "num_hidden_layers": 30, "rms_norm_eps": 1e-6,
        "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "attention_bias": false,
        "global_head_dim": 512, "num_global_key_value_heads": null, "per_layer_config": null,
        "attention_k_eq_v": false, "sliding_window": 512, "layer_types": null,
        "rope_parameters": {
          "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
          "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}},
        "intermediate_size": 9216, "hidden_activation": "gelu_pytorch_tanh", "enable_moe_block": false,
        "num_experts": null, "num_experts_per_tok": null, "moe_intermediate_size": null,
        "final_logit_softcapping": null, "use_bidirectional_attention": null,
        "hidden_size_per_layer_input": 256, "num_kv_shared_layers": 0, "tie_word_embeddings": true,
        "max_position_embeddings": 131072, "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 2})"_json,
          .spellings = {{{"num_experts_per_tok", "top_k_experts"}}},
          .fields = {{"global_head_dim", "attention.full.head_size"},
                     {"num_global_key_value_heads", "attention.full.kv_heads", true},
                     {"attention_k_eq_v", "attention.full.values_from_keys"},
                     {"final_logit_softcapping", "logit_cap", true}},
          .fixed =
              "activation: TANH_GELU layer_scales: true norm { placement: SANDWICH } "
              "attention { qk_norm: PER_HEAD value_norm: true scale: 1 } "
              "experts { activation: TANH_GELU own_norms: true } "
              "router { renormalize: true expert_scales: true }",
          .normalize = normalize_gemma,
          .read = read_gemma,
          .write = write_gemma,
          .slides = [](int layer, int /*boundary*/) { return (layer + 1) % 6 != 0; },
          .tensors = {{"attention_output_norm", "post_attention_layernorm.weight"},
                      {"feed_forward_output_norm", "post_feedforward_layernorm.weight"},
                      {"shared.input_norm", "pre_feedforward_layernorm.weight"},
                      {"shared.result_norm", "post_feedforward_layernorm_1.weight"},
                      {"routed.input_norm", "pre_feedforward_layernorm_2.weight"},
                      {"routed.result_norm", "post_feedforward_layernorm_2.weight"},
                      {"shared.up:gate", "mlp.gate_proj.weight"},
                      {"shared.up:up", "mlp.up_proj.weight"},
                      {"shared.down", "mlp.down_proj.weight"},
                      {"router.input_scale", "router.scale"},
                      {"router.weight", "router.proj.weight"},
                      {"router.expert_scales", "router.per_expert_scale"},
                      {"experts.up", "experts.gate_up_proj"},
                      {"experts.down", "experts.down_proj"},
                      {"scale", "layer_scalar"}},
          .published = {.takes_own_models = false,
                        .tokenizers = {TokenizerKind::kByteLevel, TokenizerKind::kSentencePiece}},
          .only_own_models = true};
}
