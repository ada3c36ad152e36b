#include "model/hf_description.h"

#include "absl/strings/str_join.h"
#include "google/protobuf/text_format.h"
#include "google/protobuf/util/message_differencer.h"
#include "model/architecture.h"
#include "model/hf_config.h"
#include "model/hf_settings.h"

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

json describe_experts(const config::Model& model, bool can_list_dense_layers) {
  std::vector<int> sparse;
  std::vector<int> dense;
  for (int layer = 0; layer < model.layers(); ++layer) {
    (is_moe_layer(model, layer) ? sparse : dense).push_back(layer);
  }
  const config::Experts& experts = model.experts();
  const bool has_step = !can_list_dense_layers && sparse.size() > 1;
  return {
      {"num_experts", experts.count()},
      {"num_experts_per_tok", model.router().top_k()},
      {"moe_intermediate_size", experts.width()},
      {"shared_expert_intermediate_size", experts.shared_width()},
      {"n_shared_experts", experts.shared_width() / experts.width()},
      {"norm_topk_prob", model.router().renormalize()},
      {"moe_norm_min", model.router().renormalize() ? 1e-12 : 1.0},
      {"intermediate_size", model.dense().has_width() ? model.dense().width() : experts.width()},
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

// What decides a model's outputs, spelled in one way.
config::Model essence_of(const config::Model& model) {
  config::Model essence;
  essence.set_vocabulary(model.vocabulary());
  essence.set_width(model.width());
  essence.set_layers(model.layers());
  essence.set_norm_epsilon(model.norm_epsilon());
  essence.set_tie_embeddings(model.tie_embeddings());
  config::Attention& attention = *essence.mutable_attention();
  attention = model.attention();
  attention.clear_full_layers();
  const bool has_experts = moe_layer_count(model) > 0;
  for (int layer = 0; layer < model.layers(); ++layer) {
    if (window_of(model, layer) == 0) attention.add_full_layers(layer);
    // A family that has dense layers can give them any width.
    if (!is_moe_layer(model, layer)) essence.mutable_dense()->add_layers(layer);
  }
  if (attention.full_layers_size() == model.layers()) {
    attention.clear_window();
    attention.clear_full_layers();
  }
  if (has_experts) {
    *essence.mutable_experts() = model.experts();
    *essence.mutable_router() = model.router();
    essence.mutable_router()->clear_bias_rate();
  }
  return essence;
}

using google::protobuf::util::MessageDifferencer;

// Lists the fields of `wanted` that `held` does not match, with their values.
void list_differences(const google::protobuf::Message& wanted,
                      const google::protobuf::Message& held, const std::string& prefix,
                      std::vector<std::string>& differences) {
  for (int index = 0; index < wanted.GetDescriptor()->field_count(); ++index) {
    const auto* field = wanted.GetDescriptor()->field(index);
    std::string path = concat(prefix, field->name());
    if (field->message_type() != nullptr && !field->is_repeated()) {
      const auto* reflection = wanted.GetReflection();
      list_differences(reflection->GetMessage(wanted, field), reflection->GetMessage(held, field),
                       path + ".", differences);
      continue;
    }
    MessageDifferencer differencer;
    differencer.set_message_field_comparison(MessageDifferencer::EQUIVALENT);
    if (differencer.CompareWithFields(wanted, held, {field}, {field})) continue;
    std::string value;
    if (!field->is_repeated()) {
      google::protobuf::TextFormat::PrintFieldValueToString(wanted, field, -1, &value);
    }
    differences.push_back(value.empty() ? path : concat(path, "=", value));
  }
}

// A family is exact if what we would write for it reads back as the same model.
std::vector<std::string> obstacles_to(const HfFamily& family, const config::Model& model) {
  if (const char* field = family.limit == nullptr ? nullptr : family.limit(model)) {
    return {concat("model.", field)};
  }
  config::Model held = parse_hf_config(write_hf_config(model, family), "config.json").model;
  if (!held.attention().has_head_size() && model.width() % model.attention().heads() == 0) {
    held.mutable_attention()->set_head_size(model.width() / model.attention().heads());
  }
  // A bias of zeros stands for none.
  if (!model.router().selection_bias()) held.mutable_router()->set_selection_bias(false);
  std::vector<std::string> obstacles;
  list_differences(essence_of(model), essence_of(held), "model.", obstacles);
  return obstacles;
}

// The settings of parts that are in none of the families.
std::vector<std::string> parts_without_family(const config::Model& model) {
  config::Model parts;
  *parts.mutable_norm() = model.norm();
  parts.set_activation(model.activation());
  parts.mutable_attention()->set_modality_bias(model.attention().modality_bias());
  parts.mutable_image()->set_fusion(model.image().fusion());
  parts.mutable_audio()->set_fusion(model.audio().fusion());
  *parts.mutable_heads() = model.heads();
  parts.mutable_heads()->clear_pooling();
  parts.mutable_heads()->clear_contrastive_temperature();
  std::vector<std::string> settings;
  list_differences(parts, config::Model(), "model.", settings);
  return settings;
}

std::string caveat_of(const HfFamily& family, const config::Model& model) {
  if (!default_settings(family).contains("moe_norm_min") || model.router().renormalize()) return "";
  return concat("the export is ", family.name,
                " with moe_norm_min=1, which turns renormalisation off. transformers honours "
                "that; check that any other program does");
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
  values.update(describe_experts(model, defaults.contains("mlp_only_layers")));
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
  return file.dump(2) + "\n";
}

ExportChoice choose_export_family(const config::Model& model) {
  if (const std::vector<std::string> parts = parts_without_family(model); !parts.empty()) {
    return {nullptr, "no Hugging Face family can hold " + absl::StrJoin(parts, " or ")};
  }
  std::vector<const HfFamily*> candidates;
  for (const HfFamily& family : hf_families()) {
    if (family.has_experts != (moe_layer_count(model) > 0)) continue;
    candidates.insert(family.name == model.family() ? candidates.begin() : candidates.end(),
                      &family);
  }
  const auto lacks = [](const HfFamily& family, const std::vector<std::string>& obstacles) {
    return concat(family.name, " cannot hold ", absl::StrJoin(obstacles, " or "));
  };
  std::string own_problem;
  std::vector<std::string> nearest;
  size_t fewest = SIZE_MAX;
  for (const HfFamily* family : candidates) {
    const std::vector<std::string> obstacles = obstacles_to(*family, model);
    if (obstacles.empty()) {
      std::vector<std::string> notes;
      if (!own_problem.empty())
        notes.push_back(concat("the export is ", family->name, ", since ", own_problem));
      if (const std::string caveat = caveat_of(*family, model); !caveat.empty())
        notes.push_back(caveat);
      return {family, absl::StrJoin(notes, "; ")};
    }
    if (family->name == model.family()) {
      own_problem = lacks(*family, obstacles);
      continue;
    }
    if (obstacles.size() < fewest) nearest.clear();
    fewest = std::min(fewest, obstacles.size());
    if (obstacles.size() == fewest) nearest.push_back(lacks(*family, obstacles));
  }
  if (!own_problem.empty()) nearest.insert(nearest.begin(), own_problem);
  return {nullptr,
          "no Hugging Face family computes the same outputs: " + absl::StrJoin(nearest, "; ")};
}

}  // namespace moiety
