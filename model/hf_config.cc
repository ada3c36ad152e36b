#include "model/hf_config.h"

#include <nlohmann/json.hpp>

#include "absl/algorithm/container.h"
#include "runtime/core/error.h"
#include "runtime/io/file.h"

namespace moiety {
namespace {

using nlohmann::json;

// A family is its defaults, in the config's own terms as transformers has them, and what its code
// does whatever the config says.
struct Family {
  const char* name;
  config::Attention::QkNorm qk_norm;
  const char* defaults;
  const char* fixed;
};

constexpr const char* kCommonDefaults = R"({
  "hidden_act": "silu", "initializer_range": 0.02, "tie_word_embeddings": false,
  "attention_bias": false, "norm_topk_prob": false, "rope_theta": 1e4, "decoder_sparse_step": 1,
  "mlp_only_layers": [], "use_sliding_window": false})";

constexpr std::array kFamilies{
    Family{"mixtral", config::Attention::NONE,
           R"({"vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 14336,
               "num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8,
               "rms_norm_eps": 1e-5, "rope_theta": 1e6, "num_experts": 8,
               "num_experts_per_tok": 2})",
           R"({"norm_topk_prob": true, "use_sliding_window": true, "attention_bias": false,
               "moe_intermediate_size": null, "shared_expert_intermediate_size": null})"},
    Family{"olmoe", config::Attention::ALL_HEADS,
           R"({"vocab_size": 50304, "hidden_size": 2048, "intermediate_size": 2048,
               "num_hidden_layers": 16, "num_attention_heads": 16, "rms_norm_eps": 1e-5,
               "num_experts": 64, "num_experts_per_tok": 8})",
           R"({"use_sliding_window": false, "moe_intermediate_size": null,
               "shared_expert_intermediate_size": null})"},
    Family{"qwen2_moe", config::Attention::NONE,
           R"({"vocab_size": 151936, "hidden_size": 2048, "intermediate_size": 5632,
               "num_hidden_layers": 24, "num_attention_heads": 16, "num_key_value_heads": 16,
               "rms_norm_eps": 1e-6, "num_experts": 60, "num_experts_per_tok": 4,
               "moe_intermediate_size": 1408, "shared_expert_intermediate_size": 5632,
               "qkv_bias": true, "sliding_window": 4096, "max_window_layers": 28})",
           R"({"attention_bias": false})"},
    Family{"qwen3_moe", config::Attention::PER_HEAD,
           R"({"vocab_size": 151936, "hidden_size": 2048, "intermediate_size": 6144,
               "num_hidden_layers": 24, "num_attention_heads": 32, "num_key_value_heads": 4,
               "rms_norm_eps": 1e-6, "num_experts": 128, "num_experts_per_tok": 8,
               "moe_intermediate_size": 768, "sliding_window": 4096})",
           R"({"shared_expert_intermediate_size": null})"}};

// A config.json with its family's defaults filled in. A null counts as absent.
class Settings {
 public:
  explicit Settings(std::string path) : path_(std::move(path)) {
    json given;
    try {
      given = json::parse(read_small_file(path_));
    } catch (const json::exception& error) {
      refuse(path_, " is not valid JSON: ", error.what());
    }
    if (!given.is_object()) refuse(path_, " is not a JSON object");
    values_ = given;
    const auto type = get<std::string>("model_type");
    family_ = absl::c_find_if(kFamilies, [&](const Family& each) { return each.name == type; });
    if (family_ == kFamilies.end()) {
      refuse(path_, ": model_type ", type,
             " is not supported; moiety reads mixtral, olmoe, qwen2_moe and qwen3_moe");
    }
    if (has("num_local_experts")) given["num_experts"] = given["num_local_experts"];
    // transformers 5 spells rope_theta and rope_scaling as one object.
    for (const char* key : {"rope_scaling", "rope_parameters"}) {
      if (has(key)) given.update(get<json::object_t>(key));
    }
    values_ = json::parse(kCommonDefaults);
    values_.update(json::parse(family_->defaults));
    values_.update(given);
    values_.update(json::parse(family_->fixed));
  }

  const Family& family() const { return *family_; }
  bool has(const char* key) const { return values_.contains(key) && !values_[key].is_null(); }

  template <class T>
  T get(const char* key) const {
    if (!has(key)) refuse(path_, " has no ", key);
    const json& value = values_[key];
    try {
      // The library would silently truncate a fraction, or wrap a large number.
      if (const T result = value.get<T>(); json(result) == value) return result;
    } catch (const json::exception&) {  // NOLINT(bugprone-empty-catch): refused below
    }
    refuse(path_, ": ", key, " cannot be ", value.dump());
  }

  template <class T>
  T get_or(const char* key, T otherwise) const {
    return has(key) ? get<T>(key) : otherwise;
  }

  void refuse_unless(const char* key, const json& supported) const {
    if (has(key) && values_[key] != supported) {
      refuse(path_, ": ", key, " is ", values_[key].dump(), ", but moiety only implements ",
             supported.dump());
    }
  }

 private:
  std::string path_;
  json values_;
  const Family* family_;
};

void refuse_unimplemented(const Settings& settings) {
  settings.refuse_unless("hidden_act", "silu");
  settings.refuse_unless("attention_dropout", 0);
  settings.refuse_unless("router_jitter_noise", 0);
  settings.refuse_unless("clip_qkv", nullptr);
  settings.refuse_unless("rope_type", "default");
  settings.refuse_unless("type", "default");
  settings.refuse_unless("partial_rotary_factor", 1);
}

void read_attention(const Settings& settings, int layers, config::Attention& attention) {
  attention.set_heads(settings.get<int>("num_attention_heads"));
  if (settings.has("num_key_value_heads")) {
    attention.set_kv_heads(settings.get<int>("num_key_value_heads"));
  }
  if (settings.has("head_dim")) attention.set_head_size(settings.get<int>("head_dim"));
  attention.set_rope_theta(settings.get<double>("rope_theta"));
  attention.set_qk_norm(settings.family().qk_norm);
  attention.set_output_bias(settings.get<bool>("attention_bias"));
  attention.set_qkv_bias(settings.get_or("qkv_bias", attention.output_bias()));
  if (!settings.get<bool>("use_sliding_window")) return;
  attention.set_window(settings.get_or("sliding_window", 0));
  if (settings.family().name != std::string_view("qwen2_moe")) return;
  const auto types = settings.get_or("layer_types", std::vector<std::string>());
  for (int layer = 0; layer < layers; ++layer) {
    const bool slides = layer < std::ssize(types)
                            ? types[layer] == "sliding_attention"
                            : layer % 2 == 0 && layer < settings.get<int>("max_window_layers");
    if (!slides) attention.add_full_layers(layer);
  }
}

void read_experts(const Settings& settings, int layers, config::Model& model) {
  config::Experts& experts = *model.mutable_experts();
  const int dense_width = settings.get<int>("intermediate_size");
  experts.set_count(settings.get<int>("num_experts"));
  experts.set_width(settings.get_or("moe_intermediate_size", dense_width));
  experts.set_shared_width(settings.get_or("shared_expert_intermediate_size", 0));
  experts.set_shared_gate(experts.shared_width() > 0);
  model.mutable_router()->set_top_k(settings.get<int>("num_experts_per_tok"));
  model.mutable_router()->set_renormalize(settings.get<bool>("norm_topk_prob"));
  model.mutable_router()->set_bias_rate(0);

  model.mutable_dense()->set_width(dense_width);
  const auto listed = settings.get_or("mlp_only_layers", std::vector<int>());
  const int step = std::max(1, settings.get<int>("decoder_sparse_step"));
  for (int layer = 0; layer < layers; ++layer) {
    if (absl::c_linear_search(listed, layer) || (layer + 1) % step != 0) {
      model.mutable_dense()->add_layers(layer);
    }
  }
}

}  // namespace

HfArchitecture read_hf_config(const config::Model& amendments) {
  const Settings settings(amendments.hf_config());
  refuse_unimplemented(settings);
  config::Model model;
  model.set_family(settings.family().name);
  model.set_vocabulary(settings.get<int>("vocab_size"));
  model.set_width(settings.get<int>("hidden_size"));
  model.set_layers(amendments.has_layers() ? amendments.layers()
                                           : settings.get<int>("num_hidden_layers"));
  model.set_norm_epsilon(settings.get<double>("rms_norm_eps"));
  model.set_tie_embeddings(settings.get<bool>("tie_word_embeddings"));
  model.set_init_deviation(settings.get<double>("initializer_range"));
  // The limits are checked later. This only keeps an absurd count from taking long.
  const int layers = std::min(model.layers(), 1 << 16);
  read_attention(settings, layers, *model.mutable_attention());
  read_experts(settings, layers, model);

  // Merging would append to these lists.
  if (amendments.attention().full_layers_size() > 0) model.mutable_attention()->clear_full_layers();
  if (amendments.dense().layers_size() > 0) model.mutable_dense()->clear_layers();
  model.MergeFrom(amendments);
  model.clear_hf_config();
  HfArchitecture result{model, std::nullopt};
  if (settings.has("router_aux_loss_coef")) {
    result.aux_loss_coefficient = settings.get<double>("router_aux_loss_coef");
  }
  return result;
}

}  // namespace moiety
