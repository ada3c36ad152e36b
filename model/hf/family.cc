#include "model/hf/family.h"

#include "absl/strings/str_join.h"

namespace moiety {
namespace {

using nlohmann::json;

HfFamily completed(const char* name, HfFamily family) {
  json settings = R"({
      "hidden_act": "silu", "initializer_range": 0.02, "tie_word_embeddings": false,
      "rope_theta": 1e4, "num_key_value_heads": null, "max_position_embeddings": null,
      "bos_token_id": null, "eos_token_id": null, "pad_token_id": null})"_json;
  settings.update(family.settings);
  family.settings = settings;
  family.name = name;
  return family;
}

// Keys that moiety implements with one value alone: each with that value, and what another needs.
const std::vector<std::array<const char*, 3>> kFixedSettings{
    {"hidden_act", R"("silu")", "another activation than SiLU"},
    {"attention_dropout", "0", "dropout"},
    {"router_jitter_noise", "0", "router jitter"},
    {"clip_qkv", "null", "clipped attention inputs"},
    {"rope_type", R"("default")", "scaled RoPE"},
    {"partial_rotary_factor", "1", "partial RoPE"},
    {"mlp_bias", "false", "feed-forward biases"},
    {"use_bias", "false", "feed-forward biases"},
    {"kv_lora_rank", "null", "latent attention"},
    {"n_group", "1", "routing by groups"},
    {"routed_scaling_factor", "1", "scaled gates"},
    {"quantization_config", "null", "quantized weights"}};

std::vector<std::string> unimplemented_in(const json& values) {
  std::vector<std::string> missing;
  for (const auto& [key, implemented, feature] : kFixedSettings) {
    const json value = values.value(key, json());
    if (value.is_null() || value == json::parse(implemented)) continue;
    missing.push_back(
        concat(feature, " (", key, value.is_primitive() ? " is " + value.dump() : "", ")"));
  }
  return missing;
}

// transformers 4 has rope_theta and rope_scaling, where 5 has rope_parameters.
void flatten_rope(json& given, const std::string& name) {
  for (const char* key : {"rope_parameters", "rope_scaling"}) {
    const json rope = given.value(key, json());
    if (rope.is_null()) continue;
    if (!rope.is_object()) refuse(name, ": ", key, " cannot be ", rope.dump());
    if (rope.contains("type")) given["rope_type"] = rope["type"];
    for (const char* part : {"rope_type", "rope_theta", "partial_rotary_factor"}) {
      if (rope.contains(part)) given[part] = rope[part];
    }
  }
}

[[noreturn]] void refuse_family(const json& given, const std::string& name) {
  if (!given.contains("model_type")) refuse(name, " has no model_type");
  std::vector<std::string> known;
  for (const HfFamily& family : hf_families()) known.emplace_back(family.name);
  const std::vector<std::string> missing = unimplemented_in(given);
  refuse(name, ": model_type ", given["model_type"].dump(), " is not supported",
         missing.empty() ? "" : ". It needs " + absl::StrJoin(missing, ", "), ". moiety reads ",
         absl::StrJoin(known, ", "));
}

}  // namespace

std::span<const HfFamily> hf_families() {
#define MOIETY_MAKE_FAMILY(name) completed(#name, hf::name()),
  static const std::vector<HfFamily> families{MOIETY_HF_FAMILIES(MOIETY_MAKE_FAMILY)};
  return families;
}

const HfFamily* find_hf_family(std::string_view name) {
  const auto family = std::ranges::find(hf_families(), name, &HfFamily::name);
  return family == hf_families().end() ? nullptr : &*family;
}

std::pair<const HfFamily&, HfSettings> read_hf_settings(std::string_view text,
                                                        const std::string& name) {
  json given = parse_settings(text, name);
  flatten_rope(given, name);
  const json type = given.value("model_type", json());
  const HfFamily* family = type.is_string() ? find_hf_family(type.get<std::string>()) : nullptr;
  if (family == nullptr) refuse_family(given, name);

  if (given.contains("num_local_experts")) given["num_experts"] = given["num_local_experts"];
  HfSettings settings{name, family->settings, family->spellings};
  for (const auto& [key, value] : settings.values.items()) {
    // transformers takes the numbers of experts under either name.
    if (key.starts_with("num_experts")) value = given.value(key, value);
    value = given.value(family->spellings.of(key), value);
  }

  given.update(settings.values);
  if (settings.has("rotary_dim") && settings.get_or("head_dim", 0) > 0) {
    given.emplace("partial_rotary_factor",
                  settings.get<double>("rotary_dim") / settings.get<int>("head_dim"));
  }
  if (const std::vector<std::string> missing = unimplemented_in(given); !missing.empty()) {
    refuse(name, " needs what moiety does not implement: ", absl::StrJoin(missing, ", "));
  }
  return {*family, settings};
}

}  // namespace moiety
