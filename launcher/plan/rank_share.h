// What a rank of the busiest stage holds and does in a step, with the load even.
#pragma once

#include "launcher/memory/memory_use.h"

namespace moiety {

// Bytes of an update: the gradient read and cleared, the weight and two moments read and written,
// and the value's copy.
inline constexpr double kUpdateBytes = 36;

struct RankShare {
  RankShare(const config::Run& run, const Resources& ranks, const Choices& choices,
            ItemCounts items);

  bool recomputes_blocks() const {
    return choices.options.recompute == ExecutionOptions::Recompute::kBlocks;
  }
  // Of an MoE layer: dispatch and combine in each pass, and once more if recomputed.
  int exchanges() const { return recomputes_blocks() ? 6 : 4; }
  double turns() const { return passes * (choices.options.halves ? 2 : 1); }
  // Of LoRA's base.
  double base_bytes(bool of_experts) const;

  const config::Run& run;
  const Resources& ranks;
  const Choices& choices;
  ItemCounts items;
  ModelOutline outline{run.model(), run.lora()};
  TrainableCounts learning = most_trainable(run, outline);
  std::unique_ptr<Optimizer> optimizer = make_optimizer(run.optimizer());

  double stored;  // bytes of a value
  double layers;  // with experts
  int64_t peers;  // in its expert-parallel group
  double tokens, passes;
  // Weights that it holds, and that it updates.
  double local_experts, replicated;
  double experts_owned, replicated_owned;
  double whole_matrix_flops = 0;  // of its update
};

}  // namespace moiety
