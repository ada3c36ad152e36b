#include "launcher/train/training_loop.h"

#include "absl/strings/str_format.h"
#include "launcher/checkpoint/run_lock.h"
#include "launcher/checkpoint/saver.h"
#include "launcher/config/recipe.h"
#include "launcher/data/feed.h"
#include "launcher/hf/tokenizer_files.h"
#include "launcher/train/diagnostics.h"
#include "launcher/train/early_stopping.h"
#include "launcher/train/evaluation.h"
#include "launcher/train/metrics_log.h"
#include "launcher/train/profile.h"
#include "launcher/train/progress.h"
#include "launcher/train/starting_point.h"
#include "launcher/train/stopping.h"

namespace moiety {
namespace {

std::string summary_of(const Saver::Saved& saved) {
  return absl::StrFormat("saved %s (%.1f MiB, written in %.3f s; training stood still for %.3f s)",
                         saved.folder.string(), static_cast<double>(saved.bytes) / (1 << 20),
                         saved.write_s, saved.stall_s);
}

class TrainingLoop {
 public:
  TrainingLoop(TrainingInputs& inputs, LocalModel& model)
      : inputs_(inputs),
        run_(inputs.run),
        world_(model.world()),
        model_(model),
        folder_(run_.output()),
        lock_(folder_, world_),
        trainer_(run_, model),
        start_(find_starting_point(inputs, folder_, world_, trainer_)),
        state_(start_.state),
        feed_(*inputs.training, world_, run_.train().global_batch(), model.micro_batch,
              state_.samples() - state_.step() * run_.train().global_batch()),
        early_stopping_(run_),
        progress_(run_.train().steps(), world_.leads()),
        saver_(run_.checkpoint(), folder_, model,
               [this](const Saver::Saved& saved) { progress_.say(summary_of(saved)); }) {
    early_stopping_.restore(state_.recipe());
    model.store.device().compute().synchronize();
  }

  void run() {
    if (is_finished()) {
      progress_.say(concat("nothing to do: the run is at step ", state_.step(),
                           stops_early() ? ", where it stopped early. A larger "
                                           "train.early_stopping.patience"
                                         : ". A larger train.steps",
                           " extends it"));
      set_status("finished");
      return;
    }
    check_watched_figures();
    world_.together("preparing the run's folder", [&] {
      if (world_.leads()) prepare_folder();
    });
    Urge urge = Urge::kNone;
    try {
      urge = take_steps();
    } catch (const AgreedFailure&) {
      saver_.finish();  // what was being saved is still good
      throw;
    }
    saver_.finish();
    set_status(is_finished() ? "finished" : "stopped");
    if (stops_early()) {
      progress_.say(
          concat("finished early at step ", state_.step(), ": ", early_stopping_.reason_to_stop()));
    }
    if (is_finished()) return;
    progress_.say(concat("stopped after step ", state_.step(), ", since ", cause_of_stop(urge),
                         ". The same command goes on from there"));
  }

 private:
  bool stops_early() const { return !early_stopping_.reason_to_stop().empty(); }
  bool is_finished() const { return state_.step() >= run_.train().steps() || stops_early(); }
  bool is_due(int64_t every, int64_t step) const {
    return step == run_.train().steps() || (every > 0 && step % every == 0);
  }

  // Only an evaluation shows which figures there are, and a misspelt one should not wait for it.
  void check_watched_figures() {
    if (!early_stopping_.has_patterns()) return;
    StepReport report;
    evaluate(model_, *inputs_.validation, model_.micro_batch).add_to(report);
    world_.together("checking early stopping", [&] { early_stopping_.check_patterns(report); });
  }

  void prepare_folder() {
    folder_.remove_partial_checkpoints();
    const int64_t logged = start_.resumed ? state_.step() : 0;
    metrics_ = std::make_unique<MetricsLog>(folder_.metrics(), logged);
    if (run_.diagnostics().every() > 0 || std::filesystem::exists(folder_.diagnostics())) {
      diagnostics_ = open_diagnostics(folder_.diagnostics(), logged);
    }
    folder_.store_config(run_);
    if (!start_.resumed) keep_tokenizer(run_.model(), folder_.path());
    folder_.set_status("running");
  }

  void set_status(const char* status) const {
    world_.together("ending the job", [&] {
      if (!world_.leads()) return;
      folder_.remove_partial_checkpoints();
      folder_.set_status(status);
    });
  }

  // At least one, so that even a job that is always cut short gets on. Returns the last urge.
  Urge take_steps() {
    const int64_t last = run_.train().steps();
    Profiler profiler(run_.profile(), run_.output(), last, world_, model_.store.device());
    StopWatch watch(run_, world_);
    if (run_.checkpoint().every() > 0) saver_.prepare(trainer_.optimizer());
    bool save_due = false;
    while (true) {
      const int64_t step = state_.step() + 1;
      profiler.begin_step(step);
      StepReport report = take_step(step);
      profiler.end_step(report);
      if (is_due(run_.train().eval_every(), step) && inputs_.validation->samples() > 0) {
        evaluate(model_, *inputs_.validation, model_.micro_batch).add_to(report);
        early_stopping_.after_evaluation(report);
      }
      if (metrics_) metrics_->append(report);
      progress_.show(report);

      // Weights are saved, and a save is published, once they have given a finite gradient.
      const bool sound = state_.skipped_in_a_row() == 0;
      sound ? saver_.poll() : report_skipped_step();
      const Urge urge = watch.after_step(saver_.longest_save_s());
      const bool ends = is_finished() || stops(urge);
      save_due = save_due || is_due(run_.checkpoint().every(), step) || urge == Urge::kSave;
      if (ends || (save_due && sound)) {
        if (!sound) abandon_suspect_save();
        save(ends);
        watch.saved();
        save_due = false;
      }
      if (ends) return urge;
    }
  }

  void save(bool last) {
    *state_.mutable_balance() = trainer_.rebalancer().state();
    state_.clear_recipe();
    trainer_.save(*state_.mutable_recipe());
    early_stopping_.save(*state_.mutable_recipe());
    saver_.start(state_, trainer_.optimizer(), last);
  }

  void begin_step(int64_t step) {
    trainer_.begin_step(step);
    const StagePosition position = stage_at(run_, step);
    if (position.step > 1 || run_.train().stages().empty()) return;
    const std::string& name = run_.train().stages(position.index).name();
    progress_.say(concat("stage ", position.index + 1, " of ", stage_count(run_),
                         name.empty() ? "" : ": ", name));
  }

  StepReport take_step(int64_t step) {
    begin_step(step);
    auto start = std::chrono::steady_clock::now();
    std::vector<Batch> batches;
    world_.together("reading training data", [&] { batches = feed_.batches_of(step); });
    std::optional<Diagnosis> diagnosis;
    if (const int64_t every = run_.diagnostics().every();
        every > 0 && (step == 1 || is_due(every, step))) {
      const auto paused = std::chrono::steady_clock::now();
      diagnosis.emplace(run_, model_, trainer_, step, batches);
      start += std::chrono::steady_clock::now() - paused;
    }
    StepReport report = trainer_.compute_gradients(batches);
    const std::string figures = diagnosis ? diagnosis->finish() : "";
    if (diagnosis && diagnostics_) diagnostics_->append(figures);
    const bool applied = trainer_.apply_gradients(step, report);
    report.step_s = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
    state_.set_step(step);
    state_.set_samples(state_.samples() + run_.train().global_batch());
    state_.set_skipped_steps(trainer_.skipped_steps());
    state_.set_skipped_in_a_row(applied ? 0 : state_.skipped_in_a_row() + 1);
    return report;
  }

  void report_skipped_step() {
    progress_.say(concat("skipped step ", state_.step(), ": its loss or gradient is not finite"));
    if (state_.skipped_in_a_row() < run_.train().max_skipped_steps()) return;
    abandon_suspect_save();
    throw AgreedFailure(
        concat("the loss or its gradient was not finite in ", state_.skipped_in_a_row(),
               " steps in a row (train.max_skipped_steps), up to step ", state_.step(),
               ". These weights are not saved. Try a lower optimizer.learning_rate"),
        1);
  }

  void abandon_suspect_save() { saver_.abandon(state_.step() - state_.skipped_in_a_row()); }

  const TrainingInputs& inputs_;
  const config::Run& run_;
  const World& world_;
  LocalModel& model_;
  RunFolder folder_;
  RunLock lock_;
  Trainer trainer_;
  StartingPoint start_;
  checkpoint::Manifest& state_;
  Feed feed_;
  EarlyStopping early_stopping_;
  Progress progress_;
  Saver saver_;
  // On the leading rank.
  std::unique_ptr<MetricsLog> metrics_;
  std::unique_ptr<StepLog> diagnostics_;
};

}  // namespace

void run_training(TrainingInputs& inputs, LocalModel& model) { TrainingLoop(inputs, model).run(); }

}  // namespace moiety
