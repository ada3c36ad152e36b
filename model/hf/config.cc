#include "model/hf/config.h"

#include "absl/algorithm/container.h"
#include "model/hf/settings.h"

namespace moiety {
namespace {

void read_windows(const HfSettings& settings, int layers, config::Attention& attention) {
  if (!settings.get_or("use_sliding_window", false)) return;
  attention.set_window(settings.get_or("sliding_window", 0));
  if (!settings.has("layer_types") && !settings.has("max_window_layers")) return;
  const auto types = settings.get_or("layer_types", std::vector<std::string>());
  const int boundary = settings.get_or("max_window_layers", 0);
  for (int layer = 0; layer < layers; ++layer) {
    bool slides = settings.family().alternates_windows ? layer % 2 == 0 && layer < boundary
                                                       : layer >= boundary;
    if (layer < std::ssize(types)) {
      slides = types[layer] == "sliding_attention";
      if (!slides && types[layer] != "full_attention") settings.refuse_value("layer_types");
    }
    if (!slides) attention.add_full_layers(layer);
  }
}

void read_attention(const HfSettings& settings, config::Attention& attention) {
  attention.set_heads(settings.get<int>("num_attention_heads"));
  if (settings.has("num_key_value_heads")) {
    attention.set_kv_heads(settings.get<int>("num_key_value_heads"));
  }
  if (settings.has("head_dim")) attention.set_head_size(settings.get<int>("head_dim"));
  attention.set_rope_theta(settings.get<double>("rope_theta"));
  attention.set_qk_norm(settings.get_or("use_qk_norm", false) ? config::Attention::PER_HEAD
                                                              : settings.family().qk_norm);
  attention.set_output_bias(settings.get_or("attention_bias", false));
  attention.set_qkv_bias(settings.get_or("qkv_bias", attention.output_bias()));
}

// ERNIE divides by the sum of a token's gates or by `moe_norm_min`, whichever is more.
bool renormalizes(const HfSettings& settings) {
  if (!settings.has("moe_norm_min")) return settings.get_or("norm_topk_prob", false);
  const auto least = settings.get<double>("moe_norm_min");
  if (least > 1e-9 && least != 1) settings.refuse_value("moe_norm_min");
  return least != 1;
}

int shared_width_in(const HfSettings& settings, int expert_width) {
  if (!settings.has("n_shared_experts")) {
    return settings.get_or("shared_expert_intermediate_size", 0);
  }
  int width = 0;
  if (__builtin_mul_overflow(settings.get<int>("n_shared_experts"), expert_width, &width)) {
    settings.refuse_value("n_shared_experts");
  }
  return width;
}

void read_experts(const HfSettings& settings, int layers, config::Model& model) {
  const HfFamily& family = settings.family();
  config::Experts& experts = *model.mutable_experts();
  experts.set_count(settings.get<int>("num_experts"));
  experts.set_width(settings.get<int>("moe_intermediate_size"));
  experts.set_shared_width(shared_width_in(settings, experts.width()));
  experts.set_shared_gate(family.names.always_has_shared_gate && experts.shared_width() > 0);
  config::Router& router = *model.mutable_router();
  router.set_top_k(settings.get<int>("num_experts_per_tok"));
  router.set_scoring(family.scoring);
  router.set_renormalize(renormalizes(settings));

  model.mutable_dense()->set_width(settings.get_or("intermediate_size", experts.width()));
  const auto listed = settings.get_or("mlp_only_layers", std::vector<int>());
  const int step = std::max(1, settings.get_or("decoder_sparse_step", 1));
  const int first = settings.get_or("first_k_dense_replace", 0);
  const int last = settings.get_or("moe_layer_end_index", -1);
  for (int layer = 0; layer < layers; ++layer) {
    if (absl::c_linear_search(listed, layer) || (layer + 1) % step != 0 || layer < first ||
        (last != -1 && layer > last)) {
      model.mutable_dense()->add_layers(layer);
    }
  }
}

// If experts are added, they are copies of the dense layer whose gates sum to 1.
void read_dense(const HfSettings& settings, const config::Model& amendments, config::Model& model) {
  model.mutable_dense()->set_width(settings.get<int>("intermediate_size"));
  model.mutable_experts()->set_count(0);
  if (amendments.experts().has_count() && amendments.experts().count() > 0) {
    model.mutable_experts()->set_width(model.dense().width());
    model.mutable_router()->set_renormalize(true);
  }
}

// A family's default ids can lie beyond a small vocabulary.
bool is_token(const config::Model& model, int id) { return id >= 0 && id < model.vocabulary(); }

void read_tokens(const HfSettings& settings, config::Model& model) {
  for (const int id : settings.is_list("eos_token_id")
                          ? settings.get<std::vector<int>>("eos_token_id")
                          : std::vector{settings.get_or("eos_token_id", -1)}) {
    add_stop_token(id, model);
  }
  if (const int id = settings.get_or("bos_token_id", -1); is_token(model, id)) {
    model.set_start_token(id);
  }
  if (!settings.has("pad_token_id") || model.vocabulary() < 0) return;
  const int given = settings.get<int>("pad_token_id");
  const int id = given < 0 ? given + model.vocabulary() : given;  // as PyTorch counts
  if (is_token(model, id)) model.set_padding_token(id);
}

}  // namespace

HfArchitecture parse_hf_config(std::string_view text, const std::string& name,
                               const config::Model& amendments) {
  const HfSettings settings(text, name);
  const HfFamily& family = settings.family();
  config::Model model;
  model.set_vocabulary(amendments.has_vocabulary() ? amendments.vocabulary()
                                                   : settings.get<int>("vocab_size"));
  model.set_width(settings.get<int>("hidden_size"));
  model.set_layers(amendments.has_layers() ? amendments.layers()
                                           : settings.get<int>("num_hidden_layers"));
  model.set_norm_epsilon(settings.get<double>("rms_norm_eps"));
  model.set_tie_embeddings(settings.get<bool>("tie_word_embeddings"));
  model.set_init_deviation(settings.get<double>("initializer_range"));
  if (settings.has("max_position_embeddings")) {
    model.set_context_length(settings.get<int>("max_position_embeddings"));
  }
  read_tokens(settings, model);
  read_attention(settings, *model.mutable_attention());
  // The limits are checked later. This only keeps an absurd count from taking long.
  const int layers = std::min(model.layers(), 1 << 12);
  read_windows(settings, layers, *model.mutable_attention());
  if (family.has_experts) {
    read_experts(settings, layers, model);
  } else {
    read_dense(settings, amendments, model);
  }
  if (family.names.selection_bias != nullptr) {
    model.mutable_router()->set_selection_bias(true);
  } else if (!amendments.router().selection_bias()) {
    model.mutable_router()->set_bias_rate(0);
  }

  amend(model, amendments);
  model.set_family(std::string(family.name));
  HfArchitecture result{model, std::nullopt};
  if (settings.has("router_aux_loss_coef")) {
    result.aux_loss_coefficient = settings.get<double>("router_aux_loss_coef");
  }
  return result;
}

void add_stop_token(int id, config::Model& model) {
  if (is_token(model, id) && !absl::c_linear_search(model.stop_tokens(), id)) {
    model.add_stop_tokens(id);
  }
}

void add_stop_tokens(std::string_view text, const std::string& name, config::Model& model) {
  const auto ids = parse_settings(text, name).value("eos_token_id", nlohmann::json());
  for (const nlohmann::json& id : ids) {  // a lone number iterates as itself, and null as nothing
    if (!id.is_number_integer()) refuse(name, ": eos_token_id cannot be ", ids.dump());
    if (id.get<int64_t>() == id.get<int>()) add_stop_token(id.get<int>(), model);
  }
}

void amend(config::Model& model, const config::Model& amendments) {
  if (amendments.attention().full_layers_size() > 0) model.mutable_attention()->clear_full_layers();
  if (amendments.dense().layers_size() > 0) model.mutable_dense()->clear_layers();
  if (amendments.stop_tokens_size() > 0) model.clear_stop_tokens();
  if (amendments.image().mean_size() > 0) model.mutable_image()->clear_mean();
  if (amendments.image().deviation_size() > 0) model.mutable_image()->clear_deviation();
  model.MergeFrom(amendments);
}

bool is_upcycled(const config::Model& model) {
  const HfFamily* family = find_hf_family(model.family());
  return family != nullptr && !family->has_experts && model.experts().count() > 0;
}

}  // namespace moiety
