#pragma once

#include <filesystem>

#include "launcher/job/local_model.h"
#include "launcher/step/parameter_groups.h"
#include "launcher/step/qk_clip.h"
#include "launcher/step/rebalancer.h"
#include "launcher/step/term_weights.h"

namespace moiety {

// The training step. All ranks make each call together.
class Trainer {
 public:
  // Allocates gradients and the optimizer. The weights are then still to be filled.
  Trainer(const config::Run& run, LocalModel& model);

  // Every copy of the weights that this rank keeps: its values, and its master shards.
  std::vector<Slice> weight_slices() const;
  void initialize_weights() const;
  void load_weights(const std::filesystem::path& checkpoint) const;
  const ShardedOptimizer& optimizer() const { return optimizer_; }
  ShardedOptimizer& optimizer() { return optimizer_; }
  Rebalancer& rebalancer() { return rebalancer_; }

  // Freezes and thaws what the step's stage asks for.
  void begin_step(int64_t step);
  // Forward and backward over this rank's micro-batches, of which all ranks have as many. If
  // `before_each` throws, on all ranks at once, the state can still be saved but no longer trained.
  StepReport compute_gradients(
      Losses losses, const std::vector<Batch>& micro_batches,
      const std::function<void()>& before_each = [] {});
  StepReport compute_gradients(const std::vector<Batch>& micro_batches) {
    return compute_gradients(losses(), micro_batches);
  }
  Losses losses() const { return weights_.losses(); }
  // Clips, updates the weights and the selection bias, and waits until that is done. If the loss or
  // the gradient is not finite, it changes nothing and returns false.
  bool apply_gradients(int64_t step, StepReport& report);

  int64_t skipped_steps() const { return skipped_steps_; }
  void set_skipped_steps(int64_t count) { skipped_steps_ = count; }

  void save(checkpoint::RecipeState& state) const;
  // Before the moments that were saved after `step` are loaded.
  void restore(const checkpoint::RecipeState& state, int64_t step);

 private:
  const config::Run& run_;
  LocalModel& model_;
  ParameterGroups groups_;
  TermWeights weights_;
  std::unique_ptr<Optimizer> rule_;
  ShardedOptimizer optimizer_;
  Rebalancer rebalancer_;
  std::optional<QkClip> clip_;
  int64_t skipped_steps_ = 0;
  std::optional<CommunicationTimer> timer_;  // of the step under way
};

}  // namespace moiety
