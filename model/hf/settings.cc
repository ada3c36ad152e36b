#include "model/hf/settings.h"

#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"

namespace moiety {
namespace {

using nlohmann::json;

// A setting that moiety implements with one value alone.
struct FixedSetting {
  const char* key;
  const char* value;
  const char* feature;
};

constexpr std::array kFixedSettings{
    FixedSetting{"hidden_act", R"("silu")", "another activation than SiLU"},
    FixedSetting{"attention_dropout", "0", "dropout"},
    FixedSetting{"router_jitter_noise", "0", "router jitter"},
    FixedSetting{"clip_qkv", "null", "clipped attention inputs"},
    FixedSetting{"rope_type", R"("default")", "scaled RoPE"},
    FixedSetting{"partial_rotary_factor", "1", "partial RoPE"},
    FixedSetting{"mlp_bias", "false", "feed-forward biases"},
    FixedSetting{"use_bias", "false", "feed-forward biases"},
    FixedSetting{"kv_lora_rank", "null", "latent attention"},
    FixedSetting{"n_group", "1", "routing by groups"},
    FixedSetting{"routed_scaling_factor", "1", "scaled gates"},
    FixedSetting{"quantization_config", "null", "quantized weights"}};

std::vector<std::string> unimplemented_in(const json& values) {
  std::vector<std::string> missing;
  for (const FixedSetting& setting : kFixedSettings) {
    const json value = values.value(setting.key, json());
    if (value.is_null() || value == json::parse(setting.value)) continue;
    missing.push_back(concat(setting.feature, " (", setting.key,
                             value.is_primitive() ? " is " + value.dump() : "", ")"));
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

json parse_settings(std::string_view text, const std::string& name) {
  // Python writes these two, as for a tokenizer's length.
  const std::string valid =
      json::accept(text)
          ? std::string(text)
          : absl::StrReplaceAll(std::string(text),
                                {{R"(": NaN)", R"(": null)"}, {R"(": Infinity)", R"(": 1e30)"}});
  json settings;
  try {
    // Copying and printing recurse, so deep nesting would overflow the stack.
    settings = json::parse(valid, [&](int depth, json::parse_event_t, const json&) {
      if (depth > 64) refuse(name, " is nested too deeply");
      return true;
    });
  } catch (const json::exception& error) {
    refuse(name, " is not valid JSON: ", error.what());
  }
  if (!settings.is_object()) refuse(name, " is not a JSON object");
  return settings;
}

json default_settings(const HfFamily& family) {
  json settings = json::parse(kHfCommonSettings);
  settings.update(json::parse(family.settings));
  return settings;
}

std::string spelling_of(const HfFamily& family, const std::string& key) {
  return json::parse(family.spellings).value(key, key);
}

HfSettings::HfSettings(std::string_view text, std::string name) : name_(std::move(name)) {
  json given = parse_settings(text, name_);
  flatten_rope(given, name_);
  const json type = given.value("model_type", json());
  family_ = type.is_string() ? find_hf_family(type.get<std::string>()) : nullptr;
  if (family_ == nullptr) refuse_family(given, name_);

  if (given.contains("num_local_experts")) given["num_experts"] = given["num_local_experts"];
  values_ = default_settings(*family_);
  for (const auto& [key, value] : values_.items()) {
    const std::string spelling = spelling_of(*family_, key);
    if (given.contains(spelling)) {
      value = given[spelling];
    } else if (key.starts_with("num_experts") && given.contains(key)) {
      value = given[key];  // transformers takes these under either name
    }
  }
  values_.update(json::parse(family_->fixed));

  given.update(values_);
  if (has("rotary_dim") && has("head_dim") && get<int>("head_dim") > 0) {
    given.emplace("partial_rotary_factor", get<double>("rotary_dim") / get<int>("head_dim"));
  }
  if (const std::vector<std::string> missing = unimplemented_in(given); !missing.empty()) {
    refuse(name_, " needs what moiety does not implement: ", absl::StrJoin(missing, ", "));
  }
}

void HfSettings::refuse_value(const char* key) const {
  refuse(name_, ": ", spelling_of(*family_, key), " cannot be ", values_.at(key).dump());
}

}  // namespace moiety
