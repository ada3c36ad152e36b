#pragma once

#include <future>
#include <optional>

#include "launcher/checkpoint/state_writer.h"
#include "launcher/config/run_folder.h"

namespace moiety {

// Takes checkpoints, one at a time. All ranks write into a partial folder, and then the leading
// rank adds the manifest and renames it. Both happen on other threads, while the ranks agree on
// each stage between steps. All ranks make each call together.
class Saver {
 public:
  struct Saved {
    std::filesystem::path folder;
    int64_t bytes = 0;
    double stall_s = 0;  // for which this rank's training stood still
    double write_s = 0;  // that this rank took to write and sync
  };

  Saver(const config::Checkpoint& settings, RunFolder folder, const LocalModel& model,
        std::function<void(const Saved&)> on_saved);

  // Finishes any earlier save first.
  // The `last` save of a job has no training to run beside, and so needs no copy.
  void start(checkpoint::Manifest manifest, const ShardedOptimizer& optimizer, bool last = false);
  // For a job that will save before its end.
  void prepare(const ShardedOptimizer& optimizer);
  // Moves a save on, if it can without waiting.
  void poll();
  void finish();
  // Drops the save of this step, if it has not been published.
  void abandon(int64_t step);

  double longest_save_s() const { return longest_save_s_; }

 private:
  enum class Stage : uint8_t { kIdle, kWriting, kPublishing };

  void advance();
  void combine_checksums();
  void publish() const;
  // Runs `action` on all ranks. If it fails on any, the partial folder is removed.
  void or_clean_up(const std::function<void()>& action);

  config::Checkpoint settings_;
  RunFolder folder_;
  const World& world_;
  std::function<void(const Saved&)> on_saved_;
  std::string job_;
  StateWriter writer_;
  Stage stage_ = Stage::kIdle;
  checkpoint::Manifest manifest_;
  std::filesystem::path partial_;
  StateWriter::Written written_;
  Saved saved_;
  double longest_save_s_ = 0;
  std::future<void> task_;  // last, since destroying it waits for the thread
};

}  // namespace moiety
