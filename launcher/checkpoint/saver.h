#pragma once

#include <future>
#include <optional>

#include "launcher/checkpoint/own_folder.h"
#include "launcher/checkpoint/retention.h"
#include "launcher/checkpoint/state_writer.h"
#include "runtime/base/stopwatch.h"

namespace moiety {

// Takes checkpoints, one at a time. All ranks write into a partial folder, and the leading rank
// adds the manifest and renames it. If older ones are then to go, all ranks first read the new one
// back. Each phase runs on another thread, while the ranks agree on it between steps. All ranks
// make each call together. It has a communicator of its own, so any one thread may call it.
class Saver {
 public:
  struct Saved {
    std::filesystem::path folder;
    int64_t bytes = 0;
    double stall_s = 0;  // for which this rank's training stood still
    double write_s = 0;  // that this rank took to write and sync

    std::string summary() const;
  };
  enum class Occasion : uint8_t {
    kBesideTraining,
    kLast,   // needs no copy, since no update follows
    kUrgent  // the same, and does not wait to prune for an earlier save
  };

  // `job` says where the run stands.
  Saver(const checkpoint::Manifest& job, OwnFolder& folder, const ShardedOptimizer& optimizer,
        std::function<void(const Saved&)> on_saved);

  // For a job that will save before its end.
  void prepare();
  // Finishes any earlier save first. It leaves out a step that is saved already.
  void start(checkpoint::Manifest manifest, Occasion occasion);
  // Moves a save on, if it can without waiting.
  void poll();
  // The first waits until the checkpoint is there, and the second until older ones are pruned too.
  void finish_publishing();
  void finish();
  // Drops the save of this step, if it has not been published.
  void abandon(int64_t step);
  // Replaces all but the list of files in the manifest of a step that is saved.
  void amend(checkpoint::Manifest manifest);
  void set_status(const char* status);

  // Where the run's folder is now.
  RunFolder locate();
  bool lost_folder();
  // Only between saves.
  std::optional<Retention::Best> best();

  // These do not communicate.
  int64_t saved_step() const { return saved_step_; }
  double longest_save_s() const { return longest_save_s_; }
  // Whether so long has passed that another save would take `checkpoint.time_share` of the time.
  bool is_interim_due() const;

 private:
  static constexpr const char* kSaving = "saving a checkpoint";
  enum class Phase : uint8_t { kIdle, kWriting, kPublishing, kChecking, kPruning };

  void write(Occasion occasion);
  void advance();
  void begin(Phase phase, bool on_this_rank, std::function<void()> task);
  void combine_checksums();
  void publish();
  void prune();
  void name_best(const RunFolder& folder);
  void note_cost(double stall_s, double background_s);
  bool on_any_rank(bool holds) const { return world_.minimum(holds ? 0 : 1, kSaving) == 0; }
  // Runs `action` on the leading rank, in the run's folder.
  void lead(const std::function<void(const RunFolder&)>& action);
  // Errors name the partial folder as the user knows it.
  void with_real_names(const std::function<void()>& action) const;
  // Runs `action` on all ranks. If it fails on any, what was written is removed or set aside.
  void or_clean_up(Phase phase, const std::function<void()>& action);

  config::Checkpoint settings_;
  World world_;
  std::function<void(const Saved&)> on_saved_;
  OwnFolder& folder_;
  Retention retention_;
  StateWriter writer_;
  double background_weight_;  // how much of a second on another thread is lost to training

  int64_t saved_step_;
  double longest_save_s_ = 0;
  double cost_s_ = 0;
  Stopwatch idle_;  // since the last save ended

  // The save under way.
  Phase phase_ = Phase::kIdle;
  bool may_prune_ = false;
  checkpoint::Manifest manifest_;
  std::filesystem::path partial_;
  std::unique_ptr<Descriptor> open_;  // `partial_`, by a path that survives a rename
  StateWriter::Written written_;
  Saved saved_;
  double background_s_ = 0;
  bool has_surplus_ = false;  // on the leading rank
  std::future<void> task_;    // last, since destroying it waits for the thread
};

}  // namespace moiety
