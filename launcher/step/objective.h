#pragma once

#include "launcher/losses/loss.h"
#include "launcher/step/load_tally.h"
#include "launcher/step/qk_clip.h"

namespace moiety {

// For each loss, what it is a mean over, and last the tokens. All ranks call this together.
std::vector<double> count_step(const Losses& losses, const std::vector<Batch>& micro_batches,
                               const LocalModel& model);

// One step's losses and statistics. All ranks make each call together.
class Objective final : public ForwardHooks {
 public:
  // Runs any passes that the losses need of their own. The step has `norms` gradient norms.
  Objective(Losses losses, const LocalModel& model, const std::vector<Batch>& micro_batches,
            int64_t norms, QkClip* clip = nullptr);

  // Runs one chunk of the model, and leaves its losses' gradients on the tape. See PipelineWork.
  std::vector<Var> forward(Tape& tape, const Batch& batch, int chunk = 0,
                           const std::vector<Var>& inputs = {});
  Tensor squared_norms() { return sums_.on_device(squared_norms_); }
  StepReport report();

  void on_attention(const Tape& tape, const Parameter& queries, const ops::Qkv& qkv,
                    const std::vector<Span>& spans, const ops::AttentionOptions& options) override {
    if (clip_ != nullptr && !tape.recomputing()) clip_->measure(queries, qkv, spans, options);
  }
  Tensor largest_logits(const Parameter& queries) override {
    return clip_ == nullptr ? Tensor() : clip_->of_heads(queries);
  }
  LossTerm indexer_term() override;
  void on_routing(Tape& tape, const Pass& pass, const Routed& routed) override;
  void on_dispatch(const Tape& tape, int layer, const std::vector<int64_t>& slot_rows) override {
    load_.on_dispatch(tape, layer, slot_rows);
  }
  LossTerm diversity_term(int layer) override;

 private:
  struct Computed {
    Term term;
    Range total;
    double count;
  };

  void add_losses(const Output& output);

  const LocalModel& model_;
  QkClip* clip_;
  Losses losses_;  // that the step has
  std::vector<Computed> computed_;
  double tokens_;
  StepSums sums_{model_.store.device()};
  LoadTally load_{model_, sums_};
  Range peak_memory_ = sums_.reserve(model_.world().size());
  Range squared_norms_;
};

}  // namespace moiety
