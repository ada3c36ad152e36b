#include "launcher/train/training_loop.h"

#include "absl/strings/str_format.h"
#include "launcher/checkpoint/run_lock.h"
#include "launcher/config/recipe.h"
#include "launcher/data/feed.h"
#include "launcher/data/skip_counts.h"
#include "launcher/diagnostics/diagnostics.h"
#include "launcher/eval/evaluation.h"
#include "launcher/hf/carried.h"
#include "launcher/metrics/profile.h"
#include "launcher/metrics/progress.h"
#include "launcher/plan/prediction.h"
#include "launcher/stop/stop_signals.h"
#include "launcher/stop/urgent_stop.h"
#include "launcher/tokenizer/tokenizer_files.h"
#include "launcher/train/checkpointer.h"
#include "launcher/train/early_stopping.h"
#include "launcher/train/peak_rate.h"
#include "launcher/train/reference_pass.h"
#include "launcher/train/run_logs.h"

namespace moiety {
namespace {

void refuse_if_idle(const StepReport& report, int64_t step) {
  if (report.has_targets && report.grad_norm != 0) return;
  throw AgreedFailure(
      concat("nothing can learn from step ", step, ": ",
             report.has_targets
                 ? "its gradient is 0, so its rows reach only parameters that are frozen"
                 : "its rows have no target for any head whose loss has a weight",
             ". If that is meant for some steps, set train.allow_idle_steps=true"),
      2);
}

class TrainingLoop {
 public:
  TrainingLoop(TrainingInputs& inputs, LocalModel& model)
      : inputs_(inputs),
        run_(inputs.run),
        world_(model.world()),
        model_(model),
        lock_(RunFolder(run_.output()), world_),
        folder_(run_, world_),
        trainer_(run_, model),
        start_(find_starting_point(inputs, RunFolder(run_.output()), world_, trainer_)),
        state_(start_.state),
        feed_(*inputs.training, model.replica(), run_.train().global_batch(), model.micro_batch,
              state_.samples() - state_.step() * run_.train().global_batch()),
        early_stopping_(run_),
        progress_(run_.train().steps(), world_.leads()),
        profiler_(run_.profile(), run_.train().steps(), world_, model.store.device()),
        saver_(state_, folder_, trainer_.optimizer(),
               [this](const Saver::Saved& saved) { progress_.say(saved.summary()); }),
        checkpointer_(saver_, state_, [this] { return snapshot(); }),
        // An urgent stop saves on another thread, while the main one computes.
        urgent_stop_(world_, stop_is_urgent,
                     [this] { end(StopReason::kSignal, Occasion::kUrgent); }) {
    early_stopping_.restore(state_.recipe());
    model.store.device().compute().synchronize();
  }

  void run() {
    if (is_finished()) {
      progress_.say(concat("nothing to do: the run is at step ", state_.step(),
                           stops_early()              ? ", where it stopped early. A larger "
                                                        "train.early_stopping.patience"
                           : inputs_.epochs_set_steps ? ". A larger train.epochs"
                                                      : ". A larger train.steps",
                           " extends it"));
      saver_.set_status("finished");
      return;
    }
    if (!score_reference(inputs_, model_, trainer_.optimizer(), start_, feed_, saver_, progress_))
      return saver_.set_status("stopped");
    check_watched_figures();
    prepare_folder();
    try {
      take_steps();
      saver_.finish();
      checkpointer_.check_folder();
    } catch (const AgreedFailure& failure) {
      throw AgreedFailure(failure.what() + checkpointer_.save_after_failure(),
                          failure.exit_status());
    }
    if (const auto best = saver_.best(); best && is_finished()) {
      progress_.say(concat("the best checkpoint by validation is ", best->checkpoint.string()));
    }
    if (is_finished() && stops_early()) {
      progress_.say(
          concat("finished early at step ", state_.step(), ": ", early_stopping_.reason_to_stop()));
    }
  }

 private:
  using Occasion = Saver::Occasion;

  bool stops_early() const { return !early_stopping_.reason_to_stop().empty(); }
  bool is_finished() const {
    return !state_.has_unlogged() && (state_.step() >= run_.train().steps() || stops_early());
  }
  bool is_due(int64_t every, int64_t step) const {
    return step == run_.train().steps() || (every > 0 && step % every == 0);
  }

  // Only an evaluation shows which figures there are, and a misspelt one should not wait for it.
  void check_watched_figures() {
    if (!early_stopping_.has_patterns()) return;
    StepReport report;
    evaluate(run_, model_, *inputs_.validation).add_to(report);
    world_.together("checking early stopping", [&] { early_stopping_.check_patterns(report); });
  }

  void prepare_folder() {
    const RunFolder folder = saver_.locate();
    world_.on_leader("preparing the run's folder", [&] {
      const int64_t logged = state_.step() - (state_.has_unlogged() ? 1 : 0);
      logs_.emplace(folder, run_, start_.resumed ? logged : 0);
      if (const int64_t lost = logs_->last_step_found() - state_.step(); lost > 0) {
        progress_.say(concat("note: ", lost, lost == 1 ? " step was" : " steps were",
                             " lost. The last job reached step ", logs_->last_step_found(),
                             ", and this one goes back to step ", state_.step()));
      }
      // In a copy of the file, steps that follow from the epochs would cap a larger number.
      config::Run stored = run_;
      if (inputs_.epochs_set_steps) stored.mutable_train()->clear_steps();
      folder.store_config(stored);
      if (start_.resumed) return;
      keep_tokenizer(run_.model(), folder.path());
      for (const std::string& note : record_carried_tensors(run_, folder.path()))
        progress_.say("note: " + note);
    });
    saver_.set_status("running");
  }

  // Takes at least one, unless the stop is urgent, so that a job that is always cut short gets on.
  void take_steps() {
    StopPolicy policy(run_, world_);
    if (state_.has_unlogged()) {  // the last job saved a step that it had not evaluated or logged
      StepReport report;
      report.step = state_.step();
      if (!evaluate_and_log(report)) return;
      saver_.amend(snapshot());
      if (is_finished()) return saver_.set_status("finished");
    }
    checkpointer_.prepare();
    for (StepReport report; take_step(report) && evaluate_and_log(report);) {
      progress_.show(report);
      if (state_.skipped_in_a_row() == 0) {
        saver_.poll();  // a save is published once its weights have given a finite gradient
      } else {
        report_skipped_step();
      }
      const StopReason reason = policy.after_step(saver_);
      if (is_finished() || stops(reason)) return end(reason, Occasion::kLast);
      checkpointer_.save_if_due(reason, policy);
    }
  }

  void end(StopReason reason, Occasion occasion) {
    checkpointer_.save_last(occasion);
    saver_.set_status(is_finished() ? "finished" : "stopped");
    if (is_finished()) return;
    progress_.say(concat("stopped after step ", state_.step(), ", since ", cause_of_stop(reason),
                         ". The same command goes on from there"));
  }

  checkpoint::Manifest snapshot() {
    checkpoint::Manifest manifest = state_;
    *manifest.mutable_balance() = trainer_.rebalancer().state();
    manifest.clear_recipe();
    trainer_.save(*manifest.mutable_recipe());
    early_stopping_.save(*manifest.mutable_recipe());
    return manifest;
  }

  void begin_step(int64_t step) {
    profiler_.begin_step(step);
    trainer_.begin_step(step);
    const StagePosition position = stage_at(run_, step);
    if (position.step > 1 || run_.train().stages().empty()) return;
    const std::string& name = run_.train().stages(position.index).name();
    progress_.say(concat("stage ", position.index + 1, " of ", stage_count(run_),
                         name.empty() ? "" : ": ", name));
  }

  // Also gives the time that diagnostics took, which is no part of the step's.
  StepReport compute_gradients(int64_t step, double& diagnosis_s) {
    std::vector<Batch> batches;
    world_.together("reading training data", [&] { batches = feed_.batches_of(step); });
    skips_ = count_training_skips(*inputs_.training, world_, feed_.skips(), state_.skips());
    std::optional<Diagnosis> diagnosis;
    if (const int64_t every = run_.diagnostics().every();
        every > 0 && (step == 1 || is_due(every, step))) {
      const Stopwatch stopwatch;
      diagnosis.emplace(run_, model_, trainer_, step, batches);
      diagnosis_s = stopwatch.seconds();
    }
    StepReport report =
        trainer_.compute_gradients(trainer_.losses(), batches, [&] { urgent_stop_.pass_exit(); });
    diagnostics_ = diagnosis ? diagnosis->finish() : "";
    return report;
  }

  // The figures of the starting weights, which go into the first step's line.
  Figures evaluate_first() {
    const config::Train& train = run_.train();
    const bool wanted =
        train.has_eval_first() ? train.eval_first() : !run_.model().pretrained().empty();
    if (!wanted || inputs_.validation->samples() == 0) return {};
    const Evaluation result =
        evaluate(run_, model_, *inputs_.validation, [&] { urgent_stop_.pass_exit(); });
    progress_.say(absl::StrFormat("before step 1  validation %.4f", result.loss));
    Figures figures{{"initial_validation_loss", result.loss}};
    for (const auto& [key, value] : result.details) {
      if (key.starts_with("validation_")) figures.emplace_back("initial_" + key, value);
    }
    return figures;
  }

  // This and the next return false after an urgent stop.
  bool take_step(StepReport& report) {
    const int64_t step = state_.step() + 1;
    Figures initial;
    if (step == 1 && urgent_stop_.interrupts([&] { initial = evaluate_first(); })) return false;
    begin_step(step);
    const Stopwatch stopwatch;
    double diagnosis_s = 0;
    const auto compute = [&] { report = compute_gradients(step, diagnosis_s); };
    if (urgent_stop_.interrupts(compute)) return false;
    if (!run_.train().allow_idle_steps()) refuse_if_idle(report, step);
    const bool applied = trainer_.apply_gradients(step, report);
    report.step_s = stopwatch.seconds() - diagnosis_s;
    if (flops_per_token_ > 0) {
      const double tflops = report.tokens_per_s() * flops_per_token_ / world_.size() / 1e12;
      report.extras.emplace_back("tflops", tflops);
      if (peak_tflops_ > 0) report.extras.emplace_back("peak_share", tflops / peak_tflops_);
    }
    const bool ends_profile = profiler_.end_step(report);
    report.extras.insert(report.extras.end(), initial.begin(), initial.end());
    add_skip_figures(*inputs_.training, skips_.samples(), "rows", report.extras);
    *state_.mutable_skips() = skips_;
    state_.set_step(step);
    state_.set_samples(state_.samples() + run_.train().global_batch());
    state_.set_skipped_steps(trainer_.skipped_steps());
    state_.set_skipped_in_a_row(applied ? 0 : state_.skipped_in_a_row() + 1);
    state_.set_unlogged(to_json_line(report));
    state_.set_unlogged_diagnostics(diagnostics_);
    state_.clear_score();
    if (ends_profile) {
      const RunFolder folder = saver_.locate();
      world_.together("writing the profile", [&] { profiler_.write_files(folder.path()); });
    }
    return true;
  }

  bool evaluate_and_log(StepReport& report) {
    const auto evaluate_step = [&] {
      evaluate(run_, model_, *inputs_.validation, [&] { urgent_stop_.pass_exit(); }).add_to(report);
    };
    const bool evaluates =
        is_due(run_.train().eval_every(), report.step) && inputs_.validation->samples() > 0;
    if (evaluates && urgent_stop_.interrupts(evaluate_step)) return false;
    world_.together("writing the log", [&] {
      if (!logs_) return;
      logs_->append(report.step, with_evaluation(state_.unlogged(), report),
                    state_.unlogged_diagnostics());
    });
    state_.clear_unlogged();
    state_.clear_unlogged_diagnostics();
    if (!evaluates) return true;
    early_stopping_.after_evaluation(report);
    if (const auto score = early_stopping_.score_of(report)) state_.set_score(*score);
    return true;
  }

  void report_skipped_step() {
    progress_.say(concat("skipped step ", state_.step(), ": its loss or gradient is not finite"));
    if (state_.skipped_in_a_row() < run_.train().max_skipped_steps()) return;
    throw AgreedFailure(
        concat("the loss or its gradient was not finite in ", state_.skipped_in_a_row(),
               " steps in a row (train.max_skipped_steps), up to step ", state_.step(),
               ". These weights are not saved. Try a lower optimizer.learning_rate"),
        1);
  }

  const TrainingInputs& inputs_;
  const config::Run& run_;
  const World& world_;
  LocalModel& model_;
  RunLock lock_;
  OwnFolder folder_;
  Trainer trainer_;
  StartingPoint start_;
  checkpoint::Manifest& state_;
  Feed feed_;
  checkpoint::Skips skips_;  // with those of the step under way
  EarlyStopping early_stopping_;
  Progress progress_;
  Profiler profiler_;
  Saver saver_;
  Checkpointer checkpointer_;
  // An item's FLOPs follow from no count of tokens.
  double flops_per_token_ = takes_media(run_.model()) ? 0 : flops_per_token(run_);
  double peak_tflops_ = peak_tflops(run_, model_.store.device(), model_.store.precision());
  std::optional<RunLogs> logs_;  // on the leading rank
  std::string diagnostics_;      // of the step under way
  UrgentStop urgent_stop_;       // last, since its thread uses the others
};

}  // namespace

void run_training(TrainingInputs& inputs, LocalModel& model) { TrainingLoop(inputs, model).run(); }

}  // namespace moiety
