#include "launcher/job/resolve.h"

#include "absl/time/civil_time.h"
#include "launcher/config/parse.h"
#include "launcher/config/preferences.h"
#include "launcher/config/recipe.h"
#include "launcher/config/schema.h"
#include "launcher/job/earlier_run.h"
#include "launcher/job/lora_settings.h"
#include "launcher/job/model_source.h"
#include "launcher/job/new_tokens.h"
#include "launcher/job/optimizer_defaults.h"
#include "launcher/tokenizer/vocabulary.h"
#include "model/config/architecture.h"
#include "model/decoder/lora.h"
#include "model/hf/config.h"
#include "model/hf/export_choice.h"
#include "runtime/base/error.h"

namespace moiety {
namespace {

using Notices = std::vector<std::string>;

// A lone renormalised gate is always 1, so the language loss tells the router nothing.
void check_router_learns(const config::Run& run, Notices& notices) {
  const config::Router& router = run.model().router();
  if (router.top_k() > 1 || !router.renormalize() || run.model().experts().count() < 2) return;
  const char* cause = "with model.router.top_k=1 and model.router.renormalize=true, the router ";
  const char* remedy = ". Set model.router.renormalize=false";
  if (run.loss().balance() == 0 && run.loss().importance() == 0 && run.loss().z() == 0) {
    refuse(cause, "gets no gradient from the data", remedy);
  }
  notices.push_back(concat(cause, "learns from its own losses alone", remedy, " to change that"));
}

void note_balance_scope(const config::Run& run, Notices& notices) {
  const config::Loss::Scope scope = run.loss().balance_scope();
  if (scope == config::Loss::SEQUENCE) return;
  notices.push_back(concat("with loss.balance_scope=", config::Loss::Scope_Name(scope),
                           ", the step depends on how the batch is split into micro-batches",
                           scope == config::Loss::MICRO_BATCH ? " and over ranks" : ""));
}

void check_upcycling(const config::Model& model, Notices& notices) {
  if (model.pretrained().empty() || !is_upcycled(model)) {
    if (model.upcycle_noise() == 0) return;
    refuse("model.upcycle_noise needs a dense model.pretrained and a model.experts.count");
  }
  notices.push_back(concat("upcycling: each of ", model.experts().count(),
                           " experts starts from the dense layer of ", model.pretrained()));
  if (!model.router().renormalize() || model.router().capacity_factor() > 0 ||
      model.experts().identity() > 0) {
    notices.emplace_back(
        "the upcycled model will not start at the dense model's loss, which needs "
        "model.router.renormalize=true and no model.router.capacity_factor or "
        "model.experts.identity");
  }
}

void check_export(const config::Model& model, Notices& notices) {
  const ExportChoice choice = choose_export_family(model, tokenizer_kind(model.tokenizer()));
  if (choice.family == nullptr) {
    notices.push_back("this run cannot be exported, since " + choice.explanation);
  } else if (!choice.explanation.empty()) {
    notices.push_back(choice.explanation);
  }
}

void resolve_sources(google::protobuf::RepeatedPtrField<config::Source>& sources,
                     const char* name) {
  for (config::Source& source : sources) {
    if (source.path().empty()) refuse("an entry of ", name, " has no path");
    source.set_path(std::filesystem::absolute(source.path()).string());
  }
}

void check_date(const config::Data& data) {
  absl::CivilDay day;
  if (data.date().empty() ||
      (absl::ParseCivilTime(data.date(), &day) && absl::FormatCivilTime(day) == data.date())) {
    return;
  }
  refuse("data.date needs a day as YYYY-MM-DD, not ", data.date());
}

// Either of the two settings turns it on.
void resolve_mtp(config::Run& run) {
  if (run.model().mtp().layers() > 0 && !run.loss().has_mtp())
    run.mutable_loss()->set_mtp(0.1);  // as in Megatron
  if (run.loss().mtp() == 0 || run.model().mtp().layers() > 0) return;
  if (run.model().mtp().has_layers()) refuse("loss.mtp needs a model.mtp.layers above 0");
  run.mutable_model()->mutable_mtp()->set_layers(1);
}

void resolve_indexer_loss(config::Run& run) {
  const config::Indexer& indexer = run.model().attention().indexer();
  bool selects = false;
  for (int layer = 0; layer < run.model().layers(); ++layer)
    selects = selects || selecting_layer(run.model(), layer);
  const bool is_needed = run.data().sequence_length() > indexer.top_k() && !is_on(run.lora());
  if (!run.loss().has_indexer() && selects && (indexer.has_learns() ? indexer.learns() : is_needed))
    run.mutable_loss()->set_indexer(1);
  const bool learns = run.loss().indexer() > 0;
  if (learns && !selects)
    refuse("loss.indexer needs a layer that model.attention.indexer selects keys for");
  if (learns || indexer.has_learns())
    run.mutable_model()->mutable_attention()->mutable_indexer()->set_learns(learns);
}

void check_qk_clip(const config::Run& run) {
  if (run.optimizer().qk_clip() == 0) return;
  if (run.model().attention().qk_norm() != config::Attention::NONE)
    refuse("optimizer.qk_clip scales queries and keys, which model.attention.qk_norm would undo");
  if (is_on(run.lora()))
    refuse("optimizer.qk_clip scales the weights of attention, which LoRA leaves as they are");
}

void resolve_schedule(config::Run& run) {
  config::Optimizer& optimizer = *run.mutable_optimizer();
  if (!optimizer.has_schedule_steps()) optimizer.set_schedule_steps(run.train().steps());
  if (!optimizer.has_min_learning_rate()) {
    optimizer.set_min_learning_rate(optimizer.learning_rate() / 10);
  }
}

}  // namespace

config::Run read_config(const std::filesystem::path& path,
                        const std::vector<std::string>& overrides) {
  config::Run run;
  if (is_override(path)) {
    apply_override(path, run);
  } else {
    parse_file(path, run);
  }
  for (const std::string& assignment : overrides) apply_override(assignment, run);
  // A run's length on the command line replaces the file's, in whichever unit that is.
  const auto sets = [&](const char* field) {
    const auto names_it = [&](const std::string& word) { return word.starts_with(field); };
    return (is_override(path) && names_it(path)) || std::ranges::any_of(overrides, names_it);
  };
  if (sets("train.epochs=") && !sets("train.steps=")) run.mutable_train()->clear_steps();
  if (sets("train.steps=") && !sets("train.epochs=")) run.mutable_train()->clear_epochs();
  return run;
}

std::vector<std::string> resolve(config::Run& run) {
  Notices notices;
  resolve_branch(run, notices);
  for (std::string& notice : import_model(run)) notices.push_back(std::move(notice));
  check_limits(run);
  resolve_mtp(run);
  resolve_architecture(*run.mutable_model());
  resolve_lora(run, notices);
  resolve_indexer_loss(run);
  check_qk_clip(run);
  check_router_learns(run, notices);
  resolve_preferences(run);
  resolve_sources(*run.mutable_data()->mutable_train(), "data.train");
  resolve_sources(*run.mutable_data()->mutable_validation(), "data.validation");
  if (const std::string& list = run.data().augment().text().synonyms(); !list.empty()) {
    run.mutable_data()->mutable_augment()->mutable_text()->set_synonyms(
        std::filesystem::absolute(list).string());
  }
  for (std::string& notice : resolve_recipe(run)) notices.push_back(std::move(notice));
  note_balance_scope(run, notices);
  choose_fine_tuning_optimizer(run);
  resolve_schedule(run);
  fill_defaults(run);
  check_limits(run);
  check_date(run.data());
  note_new_tokens(run, notices);
  check_upcycling(run.model(), notices);
  check_export(run.model(), notices);
  return notices;
}

}  // namespace moiety
