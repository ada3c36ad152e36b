#include "model/hf/family.h"

#include "absl/strings/str_join.h"
#include "model/hf/rope_config.h"
#include "model/hf/wrapper.h"

namespace moiety {
namespace {

using nlohmann::json;

HfFamily completed(const char* name, HfFamily family) {
  json settings = R"({
      "initializer_range": 0.02, "tie_word_embeddings": false,
      "rope_theta": 1e4, "rope_parameters": null, "num_key_value_heads": null,
      "max_position_embeddings": null,
      "bos_token_id": null, "eos_token_id": null, "pad_token_id": null})"_json;
  settings.update(family.settings);
  family.settings = settings;
  family.name = name;
  return family;
}

// Keys that moiety implements with one value alone, unless the family reads them: each with that
// value, and what another needs.
const std::vector<std::array<const char*, 3>> kFixedSettings{
    {"hidden_act", R"("silu")", "another activation than SiLU"},
    {"attention_dropout", "0", "dropout"},
    {"router_jitter_noise", "0", "router jitter"},
    {"clip_qkv", "null", "clipped attention inputs"},
    {"rope_interleave", "true", "latent attention whose RoPE pairs halves"},
    {"partial_rotary_factor", "1", "partial RoPE in this family"},
    {"mlp_bias", "false", "feed-forward biases"},
    {"use_bias", "false", "feed-forward biases"},
    {"moe_layer_freq", "1", "experts in only some of the later layers"}};

std::vector<std::string> unimplemented_in(const json& given, const HfFamily& family) {
  std::vector<std::string> missing;
  for (const auto& [key, implemented, feature] : kFixedSettings) {
    const json value = given.value(key, json());
    if (value.is_null() || value == json::parse(implemented) || family.settings.contains(key))
      continue;
    missing.push_back(
        concat(feature, " (", key, value.is_primitive() ? " is " + value.dump() : "", ")"));
  }
  return missing;
}

[[noreturn]] void refuse_family(const json& given, const std::string& name) {
  if (!given.contains("model_type")) refuse(name, " has no model_type");
  std::vector<std::string> known;
  for (const HfFamily& family : hf_families()) {
    known.emplace_back(family.name);
    if (*family.alias != 0) known.emplace_back(family.alias);
  }
  for (const HfWrapper& wrapper : hf_wrappers()) known.emplace_back(wrapper.name);
  refuse(name, ": model_type ", given["model_type"].dump(), " is unknown to moiety, which reads ",
         absl::StrJoin(known, ", "));
}

}  // namespace

std::span<const HfFamily> hf_families() {
#define MOIETY_MAKE_FAMILY(name) completed(#name, hf::name()),
  static const std::vector<HfFamily> families{MOIETY_HF_FAMILIES(MOIETY_MAKE_FAMILY)};
  return families;
}

const HfFamily* find_hf_family(std::string_view name) {
  const auto family = std::ranges::find_if(hf_families(), [&](const HfFamily& each) {
    return each.name == name || (!name.empty() && each.alias == name);
  });
  return family == hf_families().end() ? nullptr : &*family;
}

std::pair<const HfFamily&, HfSettings> read_hf_settings(std::string_view text,
                                                        const std::string& name) {
  json given = unwrap_config(parse_settings(text, name), name);
  const json type = given.value("model_type", json());
  const HfFamily* family = type.is_string() ? find_hf_family(type.get<std::string>()) : nullptr;
  if (family == nullptr) refuse_family(given, name);

  normalize_rope_settings(given, name);
  if (given.contains("num_local_experts")) given["num_experts"] = given["num_local_experts"];
  HfSettings settings{name, family->settings, family->spellings};
  for (const auto& [key, value] : settings.values.items()) {
    // transformers takes the numbers of experts under either name.
    if (key.starts_with("num_experts")) value = given.value(key, value);
    value = given.value(family->spellings.of(key), value);
  }

  if (const std::vector<std::string> missing = unimplemented_in(given, *family); !missing.empty()) {
    refuse(name, " needs what moiety does not implement: ", absl::StrJoin(missing, ", "));
  }
  if (family->normalize != nullptr) family->normalize(settings);
  return {*family, settings};
}

}  // namespace moiety
