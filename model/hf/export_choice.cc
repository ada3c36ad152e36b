#include "model/hf/export_choice.h"

#include "absl/algorithm/container.h"
#include "absl/strings/str_join.h"
#include "google/protobuf/text_format.h"
#include "google/protobuf/util/message_differencer.h"
#include "model/config/architecture.h"
#include "model/hf/config.h"
#include "model/hf/description.h"
#include "model/hf/settings.h"

namespace moiety {
namespace {

using Obstacles = std::vector<std::string>;

// The rest of a medium's settings mean nothing unless it has a fusion, which no family has.
void keep_only_fusion(auto& medium) {
  const auto fusion = medium.fusion();
  medium.Clear();
  medium.set_fusion(fusion);
}

// Only what is named here is left out of comparisons. So a new setting stops the export of a model
// that uses it, until a family holds it or it is added here.
void clear_what_changes_no_output(config::Model& model) {
  clear_origin_and_training(model);
  model.mutable_heads()->clear_pooling();
  model.clear_cross_attention();
  keep_only_fusion(*model.mutable_image());
  keep_only_fusion(*model.mutable_audio());
}

// What decides a model's outputs, spelled in one way.
config::Model essence_of(const config::Model& model) {
  config::Model essence = model;
  clear_what_changes_no_output(essence);
  config::Attention& attention = *essence.mutable_attention();
  if (!attention.has_kv_heads()) attention.set_kv_heads(attention.heads());
  if (!attention.has_head_size() && attention.heads() > 0 &&
      model.width() % attention.heads() == 0) {
    attention.set_head_size(model.width() / attention.heads());
  }
  attention.clear_full_layers();
  essence.mutable_dense()->clear_layers();
  for (int layer = 0; layer < model.layers(); ++layer) {
    if (window_of(model, layer) == 0) attention.add_full_layers(layer);
    if (!is_moe_layer(model, layer)) essence.mutable_dense()->add_layers(layer);
  }
  if (attention.full_layers_size() == model.layers()) {
    attention.clear_window();
    attention.clear_full_layers();
  }
  if (essence.dense().layers().empty()) essence.clear_dense();
  if (moe_layer_count(model) == 0) {
    essence.clear_experts();
    essence.clear_router();
  }
  return essence;
}

// Lists the fields of `wanted` that `held` does not match, with their values.
void list_differences(const google::protobuf::Message& wanted,
                      const google::protobuf::Message& saved_if_deferred, const std::string& prefix,
                      Obstacles& differences) {
  using google::protobuf::util::MessageDifferencer;
  const auto* reflection = wanted.GetReflection();
  for (int index = 0; index < wanted.GetDescriptor()->field_count(); ++index) {
    const auto* field = wanted.GetDescriptor()->field(index);
    std::string path = concat(prefix, field->name());
    if (field->message_type() != nullptr && !field->is_repeated()) {
      list_differences(reflection->GetMessage(wanted, field),
                       reflection->GetMessage(saved_if_deferred, field), path + ".", differences);
      continue;
    }
    MessageDifferencer differencer;
    differencer.set_message_field_comparison(MessageDifferencer::EQUIVALENT);
    if (differencer.CompareWithFields(wanted, saved_if_deferred, {field}, {field})) continue;
    std::string value;
    if (!field->is_repeated()) {
      google::protobuf::TextFormat::PrintFieldValueToString(wanted, field, -1, &value);
    }
    differences.push_back(value.empty() ? path : concat(path, "=", value));
  }
}

// The settings that a reader of this config.json would not arrive at.
Obstacles lost_in(const std::string& config, const config::Model& model) {
  config::Model saved_if_deferred = parse_hf_config(config, "config.json").model;
  // A bias of zeros stands for none.
  if (!model.router().selection_bias())
    saved_if_deferred.mutable_router()->set_selection_bias(false);
  config::Model wanted = essence_of(model);
  saved_if_deferred = essence_of(saved_if_deferred);
  // Where the dense layers differ, naming their width too would mislead.
  if (wanted.has_dense() != saved_if_deferred.has_dense()) {
    wanted.mutable_dense()->clear_width();
    saved_if_deferred.mutable_dense()->clear_width();
  }
  Obstacles obstacles;
  list_differences(wanted, saved_if_deferred, "model.", obstacles);
  return obstacles;
}

void add_limit(const char* (*limit)(const config::Model&), const config::Model& model,
               Obstacles& obstacles) {
  if (const char* field = limit == nullptr ? nullptr : limit(model)) {
    obstacles.emplace_back(field);
  }
}

Obstacles obstacles_in_transformers(const HfFamily& family, const config::Model& model) {
  Obstacles obstacles = lost_in(write_hf_config(model, family), model);
  add_limit(family.limit, model, obstacles);
  return obstacles;
}

Obstacles obstacles_elsewhere(const HfFamily& family, const config::Model& model,
                              TokenizerKind tokenizer) {
  const HfPublished& published = family.published;
  auto config = nlohmann::json::parse(write_hf_config(model, family));
  const auto assumed = nlohmann::json::parse(published.settings);
  for (const auto& [key, value] : assumed.items()) config[spelling_of(family, key)] = value;
  Obstacles obstacles = lost_in(config.dump(), model);
  add_limit(published.limit, model, obstacles);
  if (const int shared = model.experts().shared_width();
      published.derives_shared_width && shared > 0 &&
      shared != config.at("intermediate_size").get<int>() / model.attention().kv_heads()) {
    obstacles.push_back(concat("model.experts.shared_width=", shared));
  }
  if (tokenizer != TokenizerKind::kUnknown && !converts_with(family, tokenizer)) {
    obstacles.emplace_back(tokenizer == TokenizerKind::kSentencePiece ? "a SentencePiece tokenizer"
                                                                      : "a byte-level tokenizer");
  }
  return obstacles;
}

std::string either_of(const Obstacles& obstacles) { return absl::StrJoin(obstacles, " or "); }

std::string unpublished(const HfFamily& family, const Obstacles& obstacles) {
  return concat("llama.cpp or vLLM would not run ", family.name, " rightly with ",
                either_of(obstacles));
}

struct Candidate {
  const HfFamily* family;
  Obstacles obstacles;  // in transformers

  std::string complaint() const {
    return concat(family->name, " cannot hold ", either_of(obstacles));
  }
};

std::vector<Candidate> candidates_for(const config::Model& model) {
  std::vector<Candidate> candidates;
  for (const HfFamily& family : hf_families()) {
    if (family.has_experts != (moe_layer_count(model) > 0)) continue;
    candidates.insert(family.name == model.family() ? candidates.begin() : candidates.end(),
                      {&family, obstacles_in_transformers(family, model)});
  }
  return candidates;
}

std::string why_none_is_exact(const std::vector<Candidate>& candidates,
                              const config::Model& model) {
  Obstacles common = candidates.front().obstacles;
  size_t fewest = SIZE_MAX;
  for (const Candidate& candidate : candidates) {
    std::erase_if(common, [&](const std::string& obstacle) {
      return !absl::c_linear_search(candidate.obstacles, obstacle);
    });
    if (candidate.family->name == model.family()) continue;
    fewest = std::min(fewest, candidate.obstacles.size());
  }
  if (!common.empty()) return "no Hugging Face family can hold " + either_of(common);
  std::vector<std::string> nearest;
  for (const Candidate& candidate : candidates) {
    if (candidate.family->name == model.family() || candidate.obstacles.size() == fewest) {
      nearest.push_back(candidate.complaint());
    }
  }
  return "no Hugging Face family computes the same outputs: " + absl::StrJoin(nearest, "; ");
}

bool is_as_it_came(const config::Model& model) {
  return model.has_pretrained_config() && lost_in(model.pretrained_config(), model).empty();
}

}  // namespace

bool converts_with(const HfFamily& family, TokenizerKind tokenizer) {
  return absl::c_linear_search(family.published.tokenizers, tokenizer);
}

ExportChoice choose_export_family(const config::Model& model, TokenizerKind tokenizer) {
  const std::vector<Candidate> candidates = candidates_for(model);
  ExportChoice fallback;
  std::string own_problem;
  for (const Candidate& candidate : candidates) {
    const HfFamily& family = *candidate.family;
    const bool is_own = family.name == model.family();
    if (!candidate.obstacles.empty()) {
      if (is_own) own_problem = candidate.complaint();
      continue;
    }
    const Obstacles elsewhere = obstacles_elsewhere(family, model, tokenizer);
    const std::string problem = elsewhere.empty() ? "" : unpublished(family, elsewhere);
    if (is_own && is_as_it_came(model)) {
      return {&family, false, false,
              problem.empty() ? "" : "the export is as the pretrained model came, but " + problem};
    }
    if (problem.empty()) {
      return {&family, false, model.tie_embeddings() && !family.published.ties_embeddings,
              own_problem.empty() ? ""
                                  : concat("the export is ", family.name, ", since ", own_problem)};
    }
    if (is_own) own_problem = problem;
    if (fallback.family == nullptr) {
      fallback = {&family, true, false, "export needs --transformers-only, since " + problem};
    }
  }
  if (fallback.family == nullptr) fallback.explanation = why_none_is_exact(candidates, model);
  return fallback;
}

}  // namespace moiety
