#include "launcher/checkpoint/differences.h"

#include "absl/strings/str_split.h"
#include "google/protobuf/util/message_differencer.h"
#include "launcher/config/preferences.h"
#include "launcher/config/schema.h"
#include "model/config/architecture.h"
#include "runtime/base/error.h"

namespace moiety {
namespace {

// An unset field equals its default, so a field that is added later leaves old checkpoints usable.
std::string differing_fields(const config::Run& stored, const config::Run& wanted) {
  using google::protobuf::util::MessageDifferencer;
  std::string report;
  {
    MessageDifferencer differencer;
    differencer.set_message_field_comparison(MessageDifferencer::EQUIVALENT);
    differencer.ReportDifferencesToString(&report);
    differencer.Compare(stored, wanted);
  }
  std::string lines;
  for (const auto line : absl::StrSplit(report, '\n', absl::SkipEmpty())) {
    lines += concat("\n  ", line);
  }
  return lines;
}

void clear_training_settings(auto& medium) {
  medium.mutable_encoder()->clear_pretrained();
  medium.mutable_encoder()->clear_dropout();
  medium.mutable_encoder()->clear_zero_last_layer();
  // Whether there is a scale counts, but not where it started.
  if (medium.connector().has_scale()) medium.mutable_connector()->set_scale(1);
}

// Everything in the model counts, but where it came from and how it is trained or sampled.
config::Run architecture_part(const config::Run& run) {
  config::Run part;
  config::Model& model = *part.mutable_model() = run.model();
  clear_origin_and_training(model);
  model.mutable_router()->clear_capacity_factor();
  model.mutable_cross_attention()->clear_initial_gate();
  clear_training_settings(*model.mutable_image());
  clear_training_settings(*model.mutable_audio());
  // So do the adapters, but not how their base is held.
  config::Lora& lora = *part.mutable_lora();
  if (run.lora().rank() > 0) lora = run.lora();
  lora.clear_adapter();
  lora.clear_quantization();
  lora.clear_unquantized();
  lora.clear_base_is_bf16();
  return part;
}

// Files are known by their fingerprints, so they may move, and how they store the same samples may
// change. All other fields count.
config::Run data_part(const config::Run& run) {
  config::Run part;
  part.set_seed(run.seed());
  config::Data& data = *part.mutable_data() = run.data();
  data.clear_validation();
  data.clear_media();
  data.clear_date();
  data.mutable_augment()->mutable_text()->clear_synonyms();
  data.mutable_augment()->mutable_image()->clear_keep_actions();
  for (config::Source& source : *data.mutable_train()) {
    source.clear_path();
    source.clear_name();
    source.clear_type();
    source.clear_text_field();
    source.clear_prompt_field();
    if (data.train_size() == 1) source.clear_weight();
    // No token is not token 0.
    if (!source.has_end_token()) source.set_end_token(-1);
    if (!source.has_image_token()) source.set_image_token(-1);
    if (!source.has_audio_token()) source.set_audio_token(-1);
    if (!data.isolate_documents()) source.clear_end_token();
  }
  return part;
}

}  // namespace

std::string architecture_differences(const checkpoint::Manifest& stored,
                                     const checkpoint::Manifest& wanted) {
  return differing_fields(architecture_part(stored.run()), architecture_part(wanted.run()));
}

std::string weight_differences(checkpoint::Manifest stored, checkpoint::Manifest wanted) {
  for (checkpoint::Manifest* each : {&stored, &wanted}) {
    config::Attention& attention = *each->mutable_run()->mutable_model()->mutable_attention();
    attention.clear_rope_theta();
    attention.clear_rope_scaling();
    attention.mutable_indexer()->clear_learns();
    if (attention.indexer().top_k() > 0) attention.mutable_indexer()->set_top_k(1);
  }
  return architecture_differences(stored, wanted);
}

std::string data_differences(const checkpoint::Manifest& stored,
                             const checkpoint::Manifest& wanted) {
  std::string lines = differing_fields(data_part(stored.run()), data_part(wanted.run()));
  const int sources =
      std::min({stored.data_fingerprints_size(), wanted.data_fingerprints_size(),
                stored.run().data().train_size(), wanted.run().data().train_size()});
  for (int source = 0; source < sources; ++source) {
    if (stored.data_fingerprints(source) == wanted.data_fingerprints(source)) continue;
    const auto described = [&](const checkpoint::Manifest& manifest) {
      return concat(manifest.run().data().train(source).path(), " (",
                    manifest.data_fingerprints(source), ")");
    };
    lines += concat("\n  modified: data.train[", source, "]: ", described(stored), " -> ",
                    described(wanted));
  }
  // A checkpoint may be older than these.
  if (lines.empty() && !stored.document_fingerprints().empty() &&
      !std::ranges::equal(stored.document_fingerprints(), wanted.document_fingerprints())) {
    return "\n  modified: data.train has the same tokens, but its documents start elsewhere";
  }
  return lines;
}

std::string teacher_differences(const config::Run& stored, const config::Run& wanted) {
  if (!has_teacher(stored) || !has_teacher(wanted)) return "";
  const auto described = [](const config::Distillation& settings) {
    return concat(settings.teacher(), " (", settings.teacher_fingerprint(), ")");
  };
  const config::Distillation& before = stored.loss().distill();
  const config::Distillation& now = wanted.loss().distill();
  if (before.teacher_fingerprint() != now.teacher_fingerprint())
    return concat("\n  modified: its weights: ", described(before), " -> ", described(now));
  return differing_fields(architecture_part(teacher_run(stored)),
                          architecture_part(teacher_run(wanted)));
}

std::string setting_differences(config::Run stored, const config::Run& wanted) {
  fill_defaults(stored);  // of settings that are newer than it
  std::map<std::string, std::array<std::string, 2>> values;
  for (const Setting& setting : settings_in(stored)) values[setting.path][0] = setting.text;
  for (const Setting& setting : settings_in(wanted)) values[setting.path][1] = setting.text;
  const auto shown = [](const std::string& text) { return text.empty() ? "unset" : text; };
  std::string lines;
  for (const auto& [path, texts] : values) {
    if (texts[0] == texts[1] || path == "output" || path == "model.pretrained_config") continue;
    if (path.starts_with("loss.distill.teacher_")) continue;
    lines += concat("\n  ", path, ": ", shown(texts[0]), " -> ", shown(texts[1]));
  }
  return lines;
}

}  // namespace moiety
