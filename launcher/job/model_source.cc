#include "launcher/job/model_source.h"

#include "launcher/config/parse.h"
#include "launcher/config/run_folder.h"
#include "launcher/config/schema.h"
#include "launcher/job/earlier_run.h"
#include "launcher/job/model_tokens.h"
#include "launcher/job/new_tokens.h"
#include "launcher/tokenizer/tokenizer_files.h"
#include "model/hf/config.h"
#include "model/hf/encoder.h"
#include "model/hf/media_export.h"
#include "model/hf/settings.h"
#include "model/hf/wrapper.h"
#include "runtime/base/error.h"
#include "runtime/io/file.h"

namespace moiety {
namespace {

namespace fs = std::filesystem;

std::string absolute_folder(const fs::path& path) {
  const fs::path whole = fs::absolute(path);
  return whole.has_filename() ? whole : whole.parent_path();
}

// Empty if `output` holds no run yet.
config::Run run_in_output(const config::Run& run) {
  const fs::path path = RunFolder(run.output()).config();
  config::Run stored;
  if (!run.output().empty() && fs::exists(path)) parse_file(path, stored);
  return stored;
}

// That of the weights which this run resumes or branches from.
std::optional<config::Model> earlier_model(const config::Run& run) {
  const auto manifest = earlier_manifest(run);
  return manifest ? std::optional(manifest->run().model()) : std::nullopt;
}

// A published selection bias has settled, and it does the balancing. Narrow data would move it, or
// a strong balance loss the router, away from what the experts learned.
void choose_fine_tuning_defaults(const config::Run& given, config::Run& run,
                                 std::vector<std::string>& notices) {
  constexpr double kGentleBalance = 1e-4;  // DeepSeek-V3's and GLM-4.5's
  const config::Router& asked = given.model().router();
  const bool wants_balancing =
      asked.has_selection_bias() || (asked.has_bias_rate() && asked.bias_rate() > 0);
  if (!run.model().router().selection_bias() || wants_balancing) return;
  // A run that resumes, or branches with the optimizer, keeps what it had.
  if (const auto earlier = continued_manifest(run);
      earlier && earlier->run().model().has_pretrained()) {
    const config::Run& own = earlier->run();
    if (!asked.has_bias_rate())
      run.mutable_model()->mutable_router()->set_bias_rate(own.model().router().bias_rate());
    if (!run.loss().has_balance()) run.mutable_loss()->set_balance(own.loss().balance());
    return;
  }
  run.mutable_model()->mutable_router()->set_bias_rate(0);
  if (run.loss().has_balance()) return;
  run.mutable_loss()->set_balance(kGentleBalance);
  notices.push_back(
      concat("loss.balance is ", kGentleBalance, ", since the model has a selection bias"));
}

std::vector<std::string> import_config(const fs::path& path, config::Run& run) {
  const config::Run given = run;
  const HfArchitecture imported = parse_hf_config(read_small_file(path), path, run.model());
  config::Model& model = *run.mutable_model() = imported.model;
  model.clear_hf_config();
  if (run.loss().mtp() > 0 && !model.mtp().has_layers() && imported.mtp_layers > 0)
    model.mutable_mtp()->set_layers(imported.mtp_layers);
  // The family's kind of layer means nothing without one.
  if (run.loss().mtp() == 0 && model.mtp().layers() == 0) model.clear_mtp();

  std::vector<std::string> notices;
  if (!model.pretrained().empty()) choose_fine_tuning_defaults(given, run, notices);
  if (!run.loss().has_balance() && imported.balance) {
    run.mutable_loss()->set_balance(*imported.balance);
    notices.push_back(concat("loss.balance is ", *imported.balance, ": ", imported.balance_source));
  }
  return notices;
}

[[noreturn]] void refuse_folder(const std::string& field, const fs::path& folder) {
  refuse(field, ": ", folder.string(), " is not a folder with a config.json",
         fs::exists(folder) ? ""
                            : ". To get a model from the Hub: hf download NAME --local-dir FOLDER");
}

// Takes what the folder said from the run in `output`, if that started from it.
bool recall_pretrained(config::Run& run) {
  config::Run stored = run_in_output(run);
  if (stored.model().pretrained() != run.model().pretrained()) return false;
  amend(*stored.mutable_model(), run.model());
  *run.mutable_model() = stored.model();
  if (!run.loss().has_balance()) run.mutable_loss()->set_balance(stored.loss().balance());
  return true;
}

// A llava's tower and projector become the model's own, unless it is set to take no images.
void import_llava_tower(const fs::path& folder, config::Model& model) {
  const fs::path path = folder / "config.json";
  const HfSettings settings{path, parse_settings(read_small_file(path), path)};
  const HfWrapper* wrapper = find_hf_wrapper(settings.values);
  if (wrapper == nullptr || !wrapper->has_our_tower ||
      (model.image().has_fusion() && model.image().fusion() == config::OFF))
    return;
  config::Model imported;
  config::Image& image = *imported.mutable_image() = read_llava_fusion(settings);
  image.mutable_encoder()->set_pretrained(folder);
  if (const double scale = llava_feature_scale(model, model.family()); scale != 1)
    image.mutable_connector()->set_scale(scale);
  amend(imported, model);
  model = imported;
}

std::vector<std::string> import_pretrained(config::Run& run) {
  const fs::path folder = run.model().pretrained();
  if (!fs::exists(folder / "config.json")) {
    if (recall_pretrained(run)) return {};
    if (fs::exists(RunFolder::around(folder).config())) {
      refuse("model.pretrained: ", folder.string(),
             " is a run's output. Export it and name the export, ",
             "or give it as checkpoint.branch_from beside that run's own model");
    }
    refuse_folder("model.pretrained", folder);
  }
  const bool has_own_stop_tokens = run.model().stop_tokens_size() > 0;
  std::vector<std::string> notices = import_config(folder / "config.json", run);
  config::Model& model = *run.mutable_model();
  import_llava_tower(folder, model);
  if (const fs::path path = folder / "generation_config.json";
      !has_own_stop_tokens && fs::exists(path)) {
    add_stop_tokens(read_small_file(path), path, model);
  }
  if (!model.has_tokenizer() && fs::exists(folder / "tokenizer.json") &&
      !has_byte_tokenizer(folder)) {
    model.set_tokenizer(folder);
  }
  return notices;
}

void remember_pretrained_config(config::Model& model) {
  const fs::path path = fs::path(model.pretrained()) / "config.json";
  if (model.has_pretrained_config() || !fs::exists(path)) return;
  model.set_pretrained_config(parse_settings(read_small_file(path), path).dump());
}

// An encoder that has trained goes on seeing images as it did, whatever its folder says now.
void keep_preprocessing(const config::Image& earlier, config::Image& image) {
  *image.mutable_mean() = earlier.mean();
  *image.mutable_deviation() = earlier.deviation();
  image.set_resize(earlier.resize());
  image.set_central_share(earlier.central_share());
  image.clear_filter();
  if (earlier.has_filter()) image.set_filter(earlier.filter());
}

void import_encoder(config::Run& run, Modality modality) {
  config::Model& model = *run.mutable_model();
  const MediaShape shape(model, modality);
  if (!shape.enabled() || shape.encoder().pretrained().empty()) return;
  const fs::path folder = absolute_folder(shape.encoder().pretrained());
  (shape.is_image() ? model.mutable_image()->mutable_encoder()
                    : model.mutable_audio()->mutable_encoder())
      ->set_pretrained(folder);
  if (shape.encoder().has_family()) return;
  config::Model imported;
  if (fs::exists(folder / "config.json")) {
    const config::Image earlier = earlier_model(run).value_or(config::Model()).image();
    const bool has_trained = shape.is_image() && !earlier.encoder().pretrained().empty();
    imported = read_hf_encoder(folder, {.size = has_trained || model.image().has_size(),
                                        .resize = has_trained || model.image().has_resize()});
    if (imported.has_image() != shape.is_image()) {
      refuse("model.", name_of(modality), ".encoder.pretrained: ", folder.string(),
             " holds an encoder of ", shape.is_image() ? "audio" : "images");
    }
    if (has_trained) keep_preprocessing(earlier, *imported.mutable_image());
  } else {
    const config::Model stored = run_in_output(run).model();
    if (shape.is_image()) *imported.mutable_image() = stored.image();
    if (!shape.is_image()) *imported.mutable_audio() = stored.audio();
    if (MediaShape(imported, modality).encoder().pretrained() != folder) {
      refuse_folder(concat("model.", name_of(modality), ".encoder.pretrained"), folder);
    }
  }
  amend(imported, model);
  model = imported;
}

// A run that has begun keeps the value that it began with, whatever the default is now.
void recall_initial_gate(config::Run& run) {
  if (!has_gated_fusion(run.model()) || run.model().cross_attention().has_initial_gate()) return;
  const config::Model stored = run_in_output(run).model();
  if (!has_gated_fusion(stored)) return;
  run.mutable_model()->mutable_cross_attention()->set_initial_gate(
      stored.cross_attention().initial_gate());
}

void resolve_tokenizer(config::Run& run) {
  config::Model& model = *run.mutable_model();
  if (model.tokenizer().empty()) {
    model.clear_tokenizer();
    return;
  }
  fs::path folder = absolute_folder(model.tokenizer());
  if (folder.filename() == "tokenizer.json") folder = folder.parent_path();
  if (!fs::exists(folder / "tokenizer.json")) {
    if (run.output().empty() || !fs::exists(kept_tokenizer(run.output()) / "tokenizer.json")) {
      refuse("model.tokenizer: ", folder.string(), " is not a folder with a tokenizer.json");
    }
    folder = kept_tokenizer(run.output());
  }
  model.set_tokenizer(folder);
}

}  // namespace

std::vector<std::string> import_model(config::Run& run) {
  std::vector<std::string> notices;
  const bool has_stop_tokens = run.model().stop_tokens_size() > 0;
  const bool has_vocabulary = run.model().has_vocabulary();
  if (!run.model().pretrained().empty()) {
    if (!run.model().hf_config().empty())
      refuse("set model.pretrained or model.hf_config, not both");
    run.mutable_model()->set_pretrained(absolute_folder(run.model().pretrained()));
    // With a family, the architecture has been spelled out already.
    if (!run.model().has_family()) notices = import_pretrained(run);
    remember_pretrained_config(*run.mutable_model());
  } else if (!run.model().hf_config().empty()) {
    const fs::path path = run.model().hf_config();
    notices = import_config(fs::is_directory(path) ? path / "config.json" : path, run);
  }
  recall_initial_gate(run);
  for (const Modality modality : kMedia) import_encoder(run, modality);
  resolve_tokenizer(run);
  if (!has_vocabulary && !run.model().pretrained().empty()) grow_vocabulary(run);
  check_limits(run);
  gather_end_tokens(run, has_stop_tokens);
  if (const config::Model& model = run.model();
      !model.router().has_scoring() || !model.attention().has_qk_norm()) {
    if (run.optimizer().qk_clip() > 0 && !model.attention().has_qk_norm())
      run.mutable_model()->mutable_attention()->set_qk_norm(config::Attention::NONE);
    choose_exportable_defaults(*run.mutable_model(), earlier_model(run), notices);
  }
  return notices;
}

}  // namespace moiety
