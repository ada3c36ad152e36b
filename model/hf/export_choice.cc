#include "model/hf/export_choice.h"

#include "absl/algorithm/container.h"
#include "absl/strings/str_join.h"
#include "google/protobuf/text_format.h"
#include "google/protobuf/util/message_differencer.h"
#include "model/config/architecture.h"
#include "model/config/recurrence.h"
#include "model/hf/config.h"
#include "model/hf/media_export.h"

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
  model.mutable_attention()->mutable_indexer()->clear_learns();
  model.clear_mtp();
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
  if (attention.rope_size() == attention.head_size()) attention.clear_rope_size();
  if (!is_latent(model)) attention.clear_latent();
  if (attention.indexer().top_k() == 0) attention.clear_indexer();
  if (config::Router& router = *essence.mutable_router();
      !router.has_top_groups() || router.top_groups() == router.groups()) {
    router.clear_groups();
    router.clear_top_groups();
    router.clear_group_score();
  }
  attention.clear_full_layers();
  essence.mutable_dense()->clear_layers();
  essence.mutable_recurrence()->clear_layers();
  essence.clear_only_mixer_layers();
  essence.clear_only_feed_forward_layers();
  for (int layer = 0; layer < model.layers(); ++layer) {
    if (window_of(model, layer) == 0) attention.add_full_layers(layer);
    if (is_dense_layer(model, layer)) essence.mutable_dense()->add_layers(layer);
    if (is_recurrent(model, layer)) essence.mutable_recurrence()->add_layers(layer);
    if (!has_feed_forward(model, layer)) essence.add_only_mixer_layers(layer);
    if (!has_mixer(model, layer)) essence.add_only_feed_forward_layers(layer);
  }
  if (essence.recurrence().layers().empty()) essence.clear_recurrence();
  if (attention.full().kv_heads() == attention.kv_heads())
    attention.mutable_full()->clear_kv_heads();
  if (!attention.rope()) {
    attention.clear_rope_theta();
    attention.clear_rope_size();
    attention.clear_rope_scaling();
  }
  if (attention.full_layers_size() == model.layers()) {
    attention.clear_window();
    attention.clear_full_layers();
  }
  if (essence.dense().layers().empty()) essence.clear_dense();
  if (moe_layer_count(essence) == 0) {
    essence.clear_experts();
    essence.clear_router();
  }
  return essence;
}

// Lists the fields of `wanted` that `held` does not match, with their values.
void list_differences(const google::protobuf::Message& wanted,
                      const google::protobuf::Message& held, const std::string& prefix,
                      Obstacles& differences) {
  using google::protobuf::util::MessageDifferencer;
  const auto* reflection = wanted.GetReflection();
  for (int index = 0; index < wanted.GetDescriptor()->field_count(); ++index) {
    const auto* field = wanted.GetDescriptor()->field(index);
    std::string path = concat(prefix, field->name());
    if (field->message_type() != nullptr && !field->is_repeated()) {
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

// The settings that a reader of this config.json would not arrive at.
Obstacles lost_in(const std::string& config, const config::Model& model) {
  config::Model held = parse_hf_config(config, "config.json").model;
  if (config::RopeScaling& scaling = *held.mutable_attention()->mutable_rope_scaling();
      model.attention().rope_scaling().has_original_length() && !scaling.has_original_length()) {
    scaling.set_original_length(held.context_length());
  }
  // A bias of zeros stands for none.
  if (!model.router().selection_bias()) held.mutable_router()->set_selection_bias(false);
  Obstacles obstacles;
  if (held.attention().indexer().top_k() > 0 &&
      has_paired_indexer(held) != has_paired_indexer(model))
    obstacles.emplace_back("the indexer's kind of RoPE");
  config::Model wanted = essence_of(model);
  held = essence_of(held);
  // A family may spell out the scale that others take for granted.
  for (config::Attention* attention : {wanted.mutable_attention(), held.mutable_attention()}) {
    if (attention->scale() == 1 / std::sqrt(model.attention().head_size()))
      attention->clear_scale();
  }
  // Where the dense layers differ, naming their width too would mislead.
  if (wanted.has_dense() != held.has_dense()) {
    wanted.mutable_dense()->clear_width();
    held.mutable_dense()->clear_width();
  }
  list_differences(wanted, held, "model.", obstacles);
  return obstacles;
}

// What the family's config.json for the model loses, in a reader that assumes these settings and
// has this limit.
Obstacles obstacles_in(const HfFamily& family, const config::Model& model,
                       const nlohmann::json& assumed, HfLimit limit) {
  auto config = nlohmann::json::parse(write_hf_config(model, family));
  for (const auto& [key, value] : assumed.items()) config[family.spellings.of(key)] = value;
  Obstacles obstacles = lost_in(config.dump(), model);
  if (limit != nullptr && !limit(model).empty()) obstacles.push_back(limit(model));
  return obstacles;
}

// Outside the families that were published with more, both have only LINEAR and plain YARN.
std::string unusual_scaling(const HfFamily& family, const config::Model& model) {
  using config::RopeScaling;
  const RopeScaling& scaling = model.attention().rope_scaling();
  if (scaling.kind() == RopeScaling::LLAMA3 && !family.published.has_llama3_scaling)
    return "model.attention.rope_scaling.kind=LLAMA3";
  RopeScaling plain;
  plain.set_kind(scaling.kind());
  plain.set_factor(scaling.factor());
  plain.set_original_length(scaling.original_length());
  Obstacles differences;
  list_differences(scaling, plain, "model.attention.rope_scaling.", differences);
  const bool is_usual = scaling.kind() != RopeScaling::YARN || !family.published.takes_own_models ||
                        differences.empty();
  return is_usual ? "" : differences.front();
}

// In llama.cpp or vLLM.
Obstacles obstacles_elsewhere(const HfFamily& family, const config::Model& model,
                              TokenizerKind tokenizer) {
  Obstacles obstacles =
      obstacles_in(family, model, family.published.settings, family.published.limit);
  if (!family.published.takes_own_models && family.name != model.family())
    obstacles.emplace_back("an architecture that is not from its own config.json");
  if (std::string scaling = unusual_scaling(family, model); !scaling.empty())
    obstacles.push_back(scaling);
  if (tokenizer != TokenizerKind::kUnknown && !family.converts_with(tokenizer)) {
    obstacles.emplace_back(tokenizer == TokenizerKind::kSentencePiece ? "a SentencePiece tokenizer"
                                                                      : "a byte-level tokenizer");
  }
  return obstacles;
}

std::string either_of(const Obstacles& obstacles) { return absl::StrJoin(obstacles, " or "); }

struct Candidate {
  const HfFamily* family;
  Obstacles obstacles;  // in transformers

  std::string complaint() const {
    return concat(family->name, " cannot hold ", either_of(obstacles));
  }
};

std::vector<Candidate> candidates_for(const config::Model& model) {
  std::vector<Candidate> candidates;
  const bool has_experts = moe_layer_count(essence_of(model)) > 0;
  const bool recurs = !model.recurrence().layers().empty();
  for (const HfFamily& family : hf_families()) {
    const bool is_own = family.name == model.family();
    if ((family.has_experts() != has_experts && !(family.may_be_dense && (is_own || recurs))) ||
        (!is_own && (family.only_own_models || (family.has_recurrence && !recurs))) ||
        (family.has_latent_attention() && !is_latent(model)) ||
        (family.has_indexer() && model.attention().indexer().top_k() == 0)) {
      continue;
    }
    candidates.insert(is_own ? candidates.begin() : candidates.end(),
                      {&family, obstacles_in(family, model, {}, family.limit)});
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

ExportChoice first_right_family(const config::Model& model, TokenizerKind tokenizer) {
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
    const std::string problem = concat("llama.cpp or vLLM would not run ", family.name,
                                       " rightly with ", either_of(elsewhere));
    if (is_own && is_as_it_came(model)) {
      const std::string note = "the export is as the pretrained model came, but " + problem;
      return {.family = &family, .explanation = elsewhere.empty() ? "" : note};
    }
    if (elsewhere.empty()) {
      const std::string note = concat("the export is ", family.name, ", since ", own_problem);
      return {.family = &family,
              .unties = model.tie_embeddings() && !family.published.ties_embeddings,
              .explanation = own_problem.empty() ? "" : note};
    }
    if (is_own) own_problem = problem;
    if (fallback.family == nullptr) {
      fallback = {.family = &family,
                  .transformers_only = true,
                  .explanation = "export needs --transformers-only, since " + problem};
    }
  }
  if (fallback.family == nullptr) fallback.explanation = why_none_is_exact(candidates, model);
  return fallback;
}

void add_note(ExportChoice& choice, const std::string& note) {
  choice.explanation += (choice.explanation.empty() ? "" : "; ") + note;
}

void choose_wrapper(const config::Model& model, ExportChoice& choice) {
  if (!model.has_pretrained_config()) return;
  const std::string& outer = model.pretrained_config();
  const HfWrapper* wrapper = find_hf_wrapper(parse_settings(outer, "model.pretrained_config"));
  if (wrapper == nullptr || wrapper->has_our_tower) return;
  if (choice.family->name == wrapper->family &&
      lost_in(wrap_config(outer, write_hf_config(model, *choice.family)), model).empty()) {
    choice.wrapper = wrapper;
  } else {
    add_note(choice, concat("the export is the text model alone, with no vision tower, since ",
                            wrapper->name, " cannot hold it as it was amended"));
  }
}

void check_mtp(const config::Model& model, ExportChoice& choice) {
  const HfFamily& family = *choice.family;
  if (model.mtp().layers() == 0) return;
  config::Mtp held = parse_hf_config(write_hf_config(model, family), "config.json").model.mtp();
  held.set_layers(std::min(model.mtp().layers(), family.mtp.most_layers));
  Obstacles obstacles;
  list_differences(model.mtp(), held, "model.mtp.", obstacles);
  const bool holds_some = family.has_mtp() && !family.mtp.only_carried;
  choice.drops_mtp = !holds_some || !obstacles.empty();
  if (!choice.drops_mtp) return;
  add_note(choice,
           concat("the export leaves out the MTP layers, since ", family.name,
                  holds_some ? " cannot hold " + either_of(obstacles) : " has none like them"));
}

}  // namespace

std::vector<std::string> amendments_in(const config::Model& model) {
  return lost_in(model.pretrained_config(), model);
}

ExportChoice choose_export_family(const config::Model& whole, TokenizerKind tokenizer) {
  const config::Model model = text_model_of(whole);
  ExportChoice choice = first_right_family(model, tokenizer);
  if (choice.family == nullptr) return choice;
  choose_wrapper(model, choice);
  check_mtp(model, choice);
  if (whole.image().fusion() == config::OFF) return choice;
  Obstacles obstacles = obstacles_to_llava(whole);
  if (choice.wrapper != nullptr)
    obstacles.push_back(concat("a decoder inside ", choice.wrapper->name));
  choice.as_llava = obstacles.empty();
  if (!choice.as_llava)
    add_note(choice,
             "the export has the decoder and the other parts apart, since llava cannot hold " +
                 either_of(obstacles));
  return choice;
}

}  // namespace moiety
