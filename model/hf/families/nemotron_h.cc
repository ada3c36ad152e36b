#include "absl/algorithm/container.h"
#include "model/config/architecture.h"
#include "model/config/recurrence.h"
#include "model/hf/recurrence_config.h"

namespace moiety {
namespace {

constexpr std::string_view kLayerLetters = "M*E-";

// One of those letters for each layer.
std::string pattern_in(const HfSettings& settings) {
  constexpr std::array kTypes{"linear_attention", "full_attention", "moe", "mlp"};
  if (!settings.has("layer_types")) {
    std::string pattern = settings.get_or<std::string>("hybrid_override_pattern", "ME*-");
    if (pattern.find_first_not_of(kLayerLetters) != std::string::npos)
      settings.refuse_value("hybrid_override_pattern");
    return pattern;
  }
  std::string pattern;
  for (const std::string& type : read_layer_types(settings)) {
    const size_t index = std::ranges::find(kTypes, type) - kTypes.begin();
    if (index == kTypes.size()) settings.refuse_value("layer_types");
    pattern += kLayerLetters[index];
  }
  return pattern;
}

void read_nemotron(const HfSettings& settings, config::Model& model) {
  for (const auto& [key, only] :
       {std::pair("mlp_hidden_act", "relu2"), {"mamba_hidden_act", "silu"}}) {
    if (settings.get<std::string>(key) != only) settings.refuse_value(key);
  }
  read_step_limits(settings, model);
  const std::string pattern = pattern_in(settings);
  for (int layer = 0; layer < model.layers() && !pattern.empty(); ++layer) {
    const char letter = pattern[layer % pattern.size()];
    if (letter == 'M') model.mutable_recurrence()->add_layers(layer);
    if (letter == '-') model.mutable_dense()->add_layers(layer);
    if (letter == 'M' || letter == '*') model.add_only_mixer_layers(layer);
    if (letter == 'E' || letter == '-') model.add_only_feed_forward_layers(layer);
  }
}

void write_nemotron(const config::Model& model, nlohmann::json& file) {
  write_step_limits(model, file);
  std::string pattern;
  for (int layer = 0; layer < model.layers(); ++layer) {
    pattern += has_mixer(model, layer) ? (is_recurrent(model, layer) ? 'M' : '*')
                                       : (is_moe_layer(model, layer) ? 'E' : '-');
  }
  file["hybrid_override_pattern"] = pattern;
  file.erase("layers_block_type");
  if (model.experts().latent_width() == 0) file["moe_latent_size"] = nullptr;
}

}  // namespace
}  // namespace moiety

moiety::HfFamily moiety::hf::nemotron_h() {
  std::vector<HfName> tensors{{"embedding", "model.embeddings.weight"},
                              {"final_norm", "model.norm_f.weight"},
                              {"attention_norm", "norm.weight"},
                              {"recurrence_norm", "norm.weight"},
                              {"feed_forward_norm", "norm.weight"},
                              {"attention.qkv:q", "mixer.q_proj.weight"},
                              {"attention.qkv:k", "mixer.k_proj.weight"},
                              {"attention.qkv:v", "mixer.v_proj.weight"},
                              {"attention.output", "mixer.o_proj.weight"},
                              {"dense.up", "mixer.up_proj.weight"},
                              {"dense.down", "mixer.down_proj.weight"},
                              {"router.weight", "mixer.gate.weight"},
                              {"router.selection_bias", "mixer.gate.e_score_correction_bias"},
                              {"experts.up", "mixer.experts.#.up_proj.weight"},
                              {"experts.down", "mixer.experts.#.down_proj.weight"},
                              {"experts.up", "mixer.experts.up_proj"},
                              {"experts.down", "mixer.experts.down_proj"},
                              {"shared.up", "mixer.shared_experts.up_proj.weight"},
                              {"shared.down", "mixer.shared_experts.down_proj.weight"},
                              {"latent.down", "mixer.fc1_latent_proj.weight"},
                              {"latent.up", "mixer.fc2_latent_proj.weight"}};
  std::ranges::move(mamba_tensors("mixer"), std::back_inserter(tensors));
  const auto name_in_mtp = [](int, int, const std::string& usual) {
    return usual.empty() ? "mtp." : "mtp.layers.0." + usual;
  };
  const auto needs_shared_experts = [](const config::Model& model) -> std::string {
    if (moe_layer_count(model) == 0) return "";
    return model.experts().shared_width() == 0 ? "model.experts.shared_width=0"
                                               : groups_of_one(model);
  };
  return {
      .architecture = "NemotronHForCausalLM",
      .settings = R"({
        "vocab_size": 131072, "hidden_size": 4096, "num_hidden_layers": null, "rms_norm_eps": 1e-5,
        "layer_types": null, "hybrid_override_pattern": null, "num_attention_heads": 32,
        "num_key_value_heads": 8, "head_dim": 128, "intermediate_size": 21504,
        "mlp_hidden_act": "relu2", "mamba_hidden_act": "silu", "ssm_state_size": 128,
        "mamba_num_heads": 128, "mamba_head_dim": 64, "n_groups": 8, "conv_kernel": 4,
        "use_conv_bias": true, "use_bias": false, "time_step_limit": null, "num_experts": 8,
        "num_experts_per_tok": 2, "moe_intermediate_size": 7688,
        "shared_expert_intermediate_size": 7688, "moe_latent_size": null,
        "routed_scaling_factor": 1.0, "n_group": 1, "topk_group": 1, "norm_topk_prob": true,
        "num_nextn_predict_layers": 0, "max_position_embeddings": 4096, "pad_token_id": null,
        "bos_token_id": 1, "eos_token_id": 2})"_json,
      .spellings = {{{"num_experts", "n_routed_experts"},
                     {"rms_norm_eps", "layer_norm_epsilon"},
                     {"layer_types", "layers_block_type"},
                     {"shared_expert_intermediate_size", "moe_shared_expert_intermediate_size"}}},
      .fields = {{"ssm_state_size", "recurrence.key_size"},
                 {"mamba_num_heads", "recurrence.heads"},
                 {"mamba_head_dim", "recurrence.head_size"},
                 {"n_groups", "recurrence.key_heads"},
                 {"conv_kernel", "recurrence.taps"},
                 {"use_conv_bias", "recurrence.convolution_bias"},
                 {"use_bias", "recurrence.bias"},
                 {"moe_latent_size", "experts.latent_width", true}},
      .fixed =
          "activation: RELU2 gated: false attention { rope: false } recurrence { kind: MAMBA2 } "
          "experts { activation: RELU2 gated: false } router { scoring: SIGMOID selection_bias: "
          "true }",
      .normalize =
          [](HfSettings& settings) {
            settings.values["num_hidden_layers"] = pattern_in(settings).size();
            settings.values["pad_token_id"] = nullptr;  // its embedding has no padding row
          },
      .read = read_nemotron,
      .write = write_nemotron,
      .tensors = tensors,
      .stored_prefix = "backbone.",
      .always_has = {"router.selection_bias"},
      .mtp = {.name_of = name_in_mtp,
              .copies_embeddings = false,
              .most_layers = 1,
              .only_carried = true},
      .limit = needs_shared_experts,
      .published = {.takes_own_models = false},
      .has_recurrence = true,
      .may_be_dense = true};
}
