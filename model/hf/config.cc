#include "model/hf/config.h"

#include "absl/algorithm/container.h"
#include "absl/strings/str_split.h"
#include "google/protobuf/text_format.h"
#include "model/config/architecture.h"
#include "model/hf/rope_config.h"

namespace moiety {
namespace {

using google::protobuf::FieldDescriptor;
using google::protobuf::Message;
using nlohmann::json;

// A family uses those rows whose key it reads. Of two rows for a field or a key, the later counts.
std::vector<HfField> fields_of(const HfFamily& family) {
  std::vector<HfField> fields{{"vocab_size", "vocabulary"},
                              {"hidden_size", "width"},
                              {"num_hidden_layers", "layers"},
                              {"rms_norm_eps", "norm_epsilon"},
                              {"tie_word_embeddings", "tie_embeddings"},
                              {"initializer_range", "init_deviation"},
                              {"num_attention_heads", "attention.heads"},
                              {"num_key_value_heads", "attention.kv_heads", true},
                              {"head_dim", "attention.head_size", true},
                              {"rope_theta", "attention.rope_theta"},
                              {"attention_bias", "attention.qkv_bias", true},
                              {"attention_bias", "attention.output_bias", true},
                              {"qkv_bias", "attention.qkv_bias", true},
                              {"num_experts", "experts.count"},
                              {"moe_intermediate_size", "experts.width"},
                              {"shared_expert_intermediate_size", "experts.shared_width", true},
                              {"num_experts_per_tok", "router.top_k"},
                              {"norm_topk_prob", "router.renormalize", true},
                              {"n_group", "router.groups", true},
                              {"topk_group", "router.top_groups", true},
                              {"routed_scaling_factor", "router.gate_scale"}};
  fields.insert(fields.end(), family.fields.begin(), family.fields.end());
  std::erase_if(fields, [&](const HfField& row) { return !family.settings.contains(row.key); });
  return fields;
}

// The field at a path such as "attention.heads", and the message that has it.
std::pair<Message*, const FieldDescriptor*> field_at(Message& message, std::string_view path) {
  const std::pair<std::string, std::string> names =
      absl::StrSplit(std::string(path), absl::MaxSplits('.', 1));
  const FieldDescriptor* field = message.GetDescriptor()->FindFieldByName(names.first);
  require(field != nullptr, "the model has no field ", path);
  if (names.second.empty()) return {&message, field};
  return field_at(*message.GetReflection()->MutableMessage(&message, field), names.second);
}

void read_field(const HfSettings& settings, const HfField& row, config::Model& model) {
  if (row.may_be_null && !settings.has(row.key)) return;
  const auto [message, field] = field_at(model, row.path);
  const auto* reflection = message->GetReflection();
  if (field->cpp_type() == FieldDescriptor::CPPTYPE_BOOL) {
    reflection->SetBool(message, field, settings.get<bool>(row.key));
  } else if (field->cpp_type() == FieldDescriptor::CPPTYPE_DOUBLE) {
    reflection->SetDouble(message, field, settings.get<double>(row.key));
  } else {
    reflection->SetInt32(message, field, settings.get<int>(row.key));
  }
}

json value_of(const HfField& row, config::Model& model) {
  const auto [message, field] = field_at(model, row.path);
  const auto* reflection = message->GetReflection();
  if (field->cpp_type() == FieldDescriptor::CPPTYPE_BOOL)
    return reflection->GetBool(*message, field);
  if (field->cpp_type() == FieldDescriptor::CPPTYPE_DOUBLE)
    return reflection->GetDouble(*message, field);
  return reflection->GetInt32(*message, field);
}

void read_windows(const HfFamily& family, const HfSettings& settings, config::Model& model) {
  if (family.has_recurrence) return;
  // A family that has no switch always uses its window.
  const bool is_always_on = !family.settings.contains("use_sliding_window");
  if (!settings.get_or("use_sliding_window", is_always_on)) return;
  if (settings.has("sliding_window"))
    model.mutable_attention()->set_window(settings.get<int>("sliding_window"));
  if (!family.settings.contains("layer_types")) return;
  const auto types = settings.get_or("layer_types", std::vector<std::string>());
  for (int layer = 0; layer < model.layers(); ++layer) {
    bool slides = family.slides(layer, settings.get_or("max_window_layers", 0));
    if (layer < std::ssize(types)) {
      slides = types[layer] == "sliding_attention";
      if (!slides && types[layer] != "full_attention") settings.refuse_value("layer_types");
    }
    if (!slides) model.mutable_attention()->add_full_layers(layer);
  }
}

json describe_windows(const config::Model& model) {
  std::vector<std::string> layer_types;
  int leading_full_layers = 0;
  for (int layer = 0; layer < model.layers(); ++layer) {
    const bool slides = window_of(model, layer) > 0;
    layer_types.emplace_back(slides ? "sliding_attention" : "full_attention");
    if (!slides && leading_full_layers == layer) ++leading_full_layers;
  }
  const bool has_window = leading_full_layers < model.layers();
  return {{"use_sliding_window", has_window},
          {"sliding_window", has_window ? json(model.attention().window()) : json()},
          {"layer_types", layer_types},
          {"max_window_layers", leading_full_layers}};
}

void read_experts(const HfSettings& settings, config::Model& model) {
  const int width = model.experts().width();
  if (settings.has("n_shared_experts")) {
    const int64_t shared = int64_t{width} * settings.get<int>("n_shared_experts");
    if (std::abs(shared) > INT32_MAX) settings.refuse_value("n_shared_experts");
    model.mutable_experts()->set_shared_width(static_cast<int>(shared));
  }
  if (!model.router().has_renormalize()) model.mutable_router()->set_renormalize(false);
  if (model.router().groups() == 1) model.mutable_router()->clear_top_groups();
  model.mutable_dense()->set_width(settings.get_or("intermediate_size", width));
  const auto listed = settings.get_or("mlp_only_layers", std::vector<int>());
  const int step = std::max(1, settings.get_or("decoder_sparse_step", 1));
  const int first = settings.get_or("first_k_dense_replace", 0);
  const auto types = settings.get_or("mlp_layer_types", std::vector<std::string>());
  for (int layer = 0; layer < model.layers(); ++layer) {
    bool is_dense =
        absl::c_linear_search(listed, layer) || (layer + 1) % step != 0 || layer < first;
    if (layer < std::ssize(types)) {
      is_dense = types[layer] == "dense";
      if (!is_dense && types[layer] != "sparse") settings.refuse_value("mlp_layer_types");
    }
    if (is_dense) model.mutable_dense()->add_layers(layer);
  }
}

json describe_feed_forward(const config::Model& model) {
  std::vector<int> dense;
  std::vector<std::string> types;
  int leading_dense_layers = 0;
  for (int layer = 0; layer < model.layers(); ++layer) {
    types.emplace_back(is_moe_layer(model, layer) ? "sparse" : "dense");
    if (!is_dense_layer(model, layer)) continue;
    dense.push_back(layer);
    if (leading_dense_layers == layer) ++leading_dense_layers;
  }
  const int width = model.experts().width();
  return {{"n_shared_experts", model.experts().shared_width() / width},
          {"intermediate_size", model.dense().has_width() ? model.dense().width() : width},
          {"mlp_only_layers", dense},
          {"mlp_layer_types", types},
          {"first_k_dense_replace", leading_dense_layers}};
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
  if (settings.has("max_position_embeddings"))
    model.set_context_length(settings.get<int>("max_position_embeddings"));
  if (settings.has("eos_token_id")) {
    for (const int id : settings.get_list<int>("eos_token_id")) add_stop_token(id, model);
  }
  if (const int id = settings.get_or("bos_token_id", -1); is_token(model, id)) {
    model.set_start_token(id);
  }
  if (!settings.has("pad_token_id") || model.vocabulary() < 0) return;
  const int given = settings.get<int>("pad_token_id");
  const int id = given < 0 ? given + model.vocabulary() : given;  // as PyTorch counts
  if (is_token(model, id)) model.set_padding_token(id);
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

void read_balance(const HfFamily& family, const HfSettings& settings, HfArchitecture& result) {
  if (settings.has("aux_loss_alpha")) {
    result.balance = settings.get<double>("aux_loss_alpha");
    result.balance_source = "aux_loss_alpha";
  }
  if (!settings.has("router_aux_loss_coef")) return;
  const double given = settings.get<double>("router_aux_loss_coef");
  const double used = std::min(given, family.largest_aux_loss_coefficient);
  result.balance = used * result.model.router().top_k();
  result.balance_source = concat(
      "router_aux_loss_coef (", used,
      used < given ? concat(", where the file's ", given, " would swamp the language loss") : "",
      ") times top_k, since Hugging Face's loss is top_k times ours");
}

}  // namespace

HfArchitecture parse_hf_config(std::string_view text, const std::string& name,
                               const config::Model& amendments) {
  const auto [family, settings] = read_hf_settings(text, name);
  config::Model model;
  require(google::protobuf::TextFormat::ParseFromString(family.fixed, &model), family.fixed);
  for (const HfField& row : fields_of(family)) read_field(settings, row, model);
  if (amendments.has_vocabulary()) model.set_vocabulary(amendments.vocabulary());
  const int layers = amendments.has_layers() ? amendments.layers() : model.layers();
  // The limits are checked later. This only keeps an absurd count from taking long.
  model.set_layers(std::min(layers, 1 << 12));
  read_tokens(settings, model);
  read_rope(settings, model);
  read_windows(family, settings, model);
  if (family.has_experts()) {
    read_experts(settings, model);
  } else {
    read_dense(settings, amendments, model);
  }
  if (family.read != nullptr) family.read(settings, model);
  if (!model.router().selection_bias() && !amendments.router().selection_bias()) {
    model.mutable_router()->set_bias_rate(0);
  }

  model.set_layers(layers);
  amend(model, amendments);
  model.set_family(family.name);
  HfArchitecture result{.model = model,
                        .mtp_layers = settings.get_or("num_nextn_predict_layers", 0)};
  read_balance(family, settings, result);
  return result;
}

std::string write_hf_config(const config::Model& model, const HfFamily& family,
                            const std::string& dtype, double balance_weight) {
  json values{{"router_aux_loss_coef", balance_weight / model.router().top_k()},
              {"aux_loss_alpha", balance_weight},
              {"num_nextn_predict_layers", model.mtp().layers()}};
  config::Model spelled_out = model;
  if (!model.attention().has_scale())
    spelled_out.mutable_attention()->set_scale(1 / std::sqrt(model.attention().head_size()));
  if (!model.router().has_top_groups())
    spelled_out.mutable_router()->set_top_groups(model.router().groups());
  for (const HfField& row : fields_of(family)) {
    if (!model.recurrence().layers().empty() ||
        !std::string_view(row.path).starts_with("recurrence."))
      values[row.key] = value_of(row, spelled_out);
  }
  values.update(describe_tokens(model));
  values.update(describe_windows(model));
  values.update(describe_feed_forward(model));

  // Where transformers 4 and 5 spell a setting differently, both spellings are written.
  json file{{"model_type", family.name},
            {"architectures", {family.architecture}},
            {"dtype", dtype},
            {"torch_dtype", dtype},
            {"hidden_act", "silu"}};
  for (const auto& [key, otherwise] : family.settings.items()) {
    file[family.spellings.of(key)] = values.value(key, otherwise);
  }
  write_rope(model, file);
  if (family.write != nullptr) family.write(model, file);
  return file.dump(2) + "\n";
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
  if (amendments.attention().indexer().shared_layers_size() > 0)
    model.mutable_attention()->mutable_indexer()->clear_shared_layers();
  if (amendments.dense().layers_size() > 0) model.mutable_dense()->clear_layers();
  if (amendments.recurrence().layers_size() > 0) model.mutable_recurrence()->clear_layers();
  if (amendments.only_mixer_layers_size() > 0) model.clear_only_mixer_layers();
  if (amendments.only_feed_forward_layers_size() > 0) model.clear_only_feed_forward_layers();
  if (amendments.stop_tokens_size() > 0) model.clear_stop_tokens();
  if (amendments.image().mean_size() > 0) model.mutable_image()->clear_mean();
  if (amendments.image().deviation_size() > 0) model.mutable_image()->clear_deviation();
  model.MergeFrom(amendments);
}

bool is_upcycled(const config::Model& model) {
  const HfFamily* family = find_hf_family(model.family());
  return family != nullptr && !family->has_experts() && model.experts().count() > 0;
}

}  // namespace moiety
