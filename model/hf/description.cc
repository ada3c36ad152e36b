#include "model/hf/description.h"

#include "model/config/architecture.h"
#include "model/hf/settings.h"

namespace moiety {
namespace {

using nlohmann::json;

json describe_attention(const config::Model& model) {
  const config::Attention& attention = model.attention();
  std::vector<std::string> layer_types;
  int leading_full_layers = 0;
  for (int layer = 0; layer < model.layers(); ++layer) {
    const bool slides = window_of(model, layer) > 0;
    layer_types.emplace_back(slides ? "sliding_attention" : "full_attention");
    if (!slides && leading_full_layers == layer) ++leading_full_layers;
  }
  const bool has_window = leading_full_layers < model.layers();
  return {{"num_attention_heads", attention.heads()},
          {"num_key_value_heads", attention.kv_heads()},
          {"head_dim", attention.head_size()},
          {"rotary_dim", attention.head_size()},
          {"rope_theta", attention.rope_theta()},
          {"partial_rotary_factor", 1.0},
          {"use_qk_norm", attention.qk_norm() == config::Attention::PER_HEAD},
          {"qkv_bias", attention.qkv_bias()},
          {"attention_bias", attention.output_bias()},
          {"use_sliding_window", has_window},
          {"sliding_window", has_window ? json(attention.window()) : json()},
          {"layer_types", layer_types},
          {"max_window_layers", leading_full_layers}};
}

int64_t dense_width_for(const HfFamily& family, const config::Model& model) {
  const config::Experts& experts = model.experts();
  // Without dense layers any width will do, so it is the one that llama.cpp needs.
  if (family.published.derives_shared_width && experts.shared_width() > 0 &&
      moe_layer_count(model) == model.layers()) {
    return smaller(int64_t{experts.shared_width()} * model.attention().kv_heads(), INT32_MAX);
  }
  return model.dense().has_width() ? model.dense().width() : experts.width();
}

json describe_experts(const HfFamily& family, const config::Model& model) {
  std::vector<int> sparse;
  std::vector<int> dense;
  for (int layer = 0; layer < model.layers(); ++layer) {
    (is_moe_layer(model, layer) ? sparse : dense).push_back(layer);
  }
  const config::Experts& experts = model.experts();
  const bool has_step = !default_settings(family).contains("mlp_only_layers") && sparse.size() > 1;
  return {{"num_experts", experts.count()},
          {"num_experts_per_tok", model.router().top_k()},
          {"moe_intermediate_size", experts.width()},
          {"shared_expert_intermediate_size", experts.shared_width()},
          {"n_shared_experts", experts.shared_width() / experts.width()},
          {"norm_topk_prob", model.router().renormalize()},
          {"moe_norm_min", model.router().renormalize() ? 1e-12 : 1.0},
          {"intermediate_size", dense_width_for(family, model)},
          {"mlp_only_layers", dense},
          {"decoder_sparse_step", has_step ? sparse[1] - sparse[0] : 1},
          {"first_k_dense_replace", sparse.empty() ? model.layers() : sparse.front()},
          {"moe_layer_end_index", sparse.empty() ? -1 : sparse.back()},
          {"num_nextn_predict_layers", 0}};
}

json describe_tokens(const config::Model& model) {
  json tokens{{"bos_token_id", nullptr}, {"eos_token_id", nullptr}, {"pad_token_id", nullptr}};
  if (model.has_start_token()) tokens["bos_token_id"] = model.start_token();
  if (model.stop_tokens_size() == 1) tokens["eos_token_id"] = model.stop_tokens(0);
  if (model.stop_tokens_size() > 1) tokens["eos_token_id"] = model.stop_tokens();
  if (model.has_padding_token() && model.padding_token() >= 0) {
    tokens["pad_token_id"] = model.padding_token();
  }
  if (model.has_context_length()) tokens["max_position_embeddings"] = model.context_length();
  return tokens;
}

}  // namespace

std::string write_hf_config(const config::Model& model, const HfFamily& family,
                            const HfExtras& extras) {
  const json defaults = default_settings(family);
  json values{{"vocab_size", model.vocabulary()},
              {"hidden_size", model.width()},
              {"num_hidden_layers", model.layers()},
              {"rms_norm_eps", model.norm_epsilon()},
              {"tie_word_embeddings", model.tie_embeddings()},
              {"initializer_range", model.init_deviation()},
              {"router_aux_loss_coef", extras.balance_weight / model.router().top_k()}};
  values.update(describe_attention(model));
  values.update(describe_experts(family, model));
  values.update(describe_tokens(model));

  // Where transformers 4 and 5 spell a setting differently, both spellings are written.
  json file{{"model_type", family.name},
            {"architectures", {family.architecture}},
            {"dtype", extras.dtype},
            {"torch_dtype", extras.dtype},
            {"rope_parameters", {{"rope_type", "default"}, {"rope_theta", values["rope_theta"]}}}};
  for (const auto& [key, otherwise] : defaults.items()) {
    file[spelling_of(family, key)] = values.value(key, otherwise);
  }
  file.update(json::parse(family.published.extra_keys));
  return file.dump(2) + "\n";
}

}  // namespace moiety
