#pragma once

#include "launcher/stop/stop_policy.h"

namespace moiety {

// When training saves: on schedule, at a new best, at its end and after a failure. Weights are
// saved only once they have given a finite gradient. All ranks make each call together.
class Checkpointer {
 public:
  // `state` is where the run stands, and `snapshot` completes it as a manifest.
  Checkpointer(Saver& saver, const checkpoint::Manifest& state,
               std::function<checkpoint::Manifest()> snapshot)
      : saver_(saver), state_(state), snapshot_(std::move(snapshot)) {}

  void prepare() {
    if (run_.checkpoint().every() > 0) saver_.prepare();
    if (const auto best = saver_.best()) best_score_ = best->score;
  }

  void save_if_due(StopReason reason, StopPolicy& policy) {
    const int64_t every = run_.checkpoint().every();
    if (reason == StopReason::kSave || (every > 0 && state_.step() % every == 0)) save_due_ = true;
    if (state_.skipped_in_a_row() > 0) return;
    const bool is_best =
        run_.checkpoint().keep_best() && state_.has_score() && state_.score() < best_score_;
    if (!save_due_ && !is_best && reason != StopReason::kInterimSave) return;
    if (is_best) best_score_ = state_.score();
    checkpoint::Manifest manifest = snapshot_();
    manifest.set_interim(!save_due_);
    saver_.start(std::move(manifest), Saver::Occasion::kBesideTraining);
    if (std::exchange(save_due_, false)) policy.saved();
    check_folder();
  }

  void save_last(Saver::Occasion occasion) {
    abandon_suspect_save();
    saver_.start(snapshot_(), occasion);
    saver_.finish_publishing();
  }

  // Returns what to add to the failure's message. A second failure would only hide the first.
  std::string save_after_failure() {
    try {
      abandon_suspect_save();
      saver_.finish();
    } catch (const AgreedFailure&) {  // NOLINT(bugprone-empty-catch): the next save takes its place
    }
    if (state_.skipped_in_a_row() >= run_.train().max_skipped_steps()) return "";
    try {
      saver_.start(snapshot_(), Saver::Occasion::kLast);
      saver_.finish();
      if (saver_.saved_step() == first_step_) return "";
      return concat(". Step ", state_.step(), " is saved in ",
                    saver_.locate().checkpoint(state_.step()).string());
    } catch (const AgreedFailure&) {
      return "";
    }
  }

  void check_folder() {
    if (!saver_.lost_folder()) return;
    throw AgreedFailure(concat(run_.output(), " was removed or replaced while the job ran"), 1);
  }

 private:
  // Drops a save of weights whose gradient has since proved not to be finite.
  void abandon_suspect_save() {
    if (state_.skipped_in_a_row() > 0) saver_.abandon(state_.step() - state_.skipped_in_a_row());
  }

  Saver& saver_;
  const checkpoint::Manifest& state_;
  const config::Run& run_ = state_.run();
  std::function<checkpoint::Manifest()> snapshot_;
  int64_t first_step_ = state_.step();
  bool save_due_ = false;  // and waiting for a step with a finite gradient
  double best_score_ = std::numeric_limits<double>::infinity();
};

}  // namespace moiety
