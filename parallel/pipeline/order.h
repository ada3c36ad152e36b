// What each stage of a pipeline does when: interleaved 1F1B, as in Megatron, in which weight
// gradients may lag behind, as in zero-bubble schedules. Nothing has to divide.
#pragma once

#include <span>
#include <vector>

#include "parallel/options.h"

namespace moiety {

struct PipelineShape {
  int stages;
  int chunks;  // of the model, a multiple of the stages
  int64_t micro_batches;
  ExecutionOptions::Splitting splitting;
  bool pairs = false;  // see ExecutionOptions

  // The most micro-batches that pass all of a stage's chunks before the next begin.
  int64_t largest_round() const;
  // The forward passes that a stage has finished before it begins those that a backward pass
  // follows.
  int64_t ahead(int stage) const;
  // For plans: the same with less of its steady state, and so as much memory and idle time.
  PipelineShape shortened() const;
};

struct PipelineAction {
  // A backward pass is either whole, or kToInputs and later kToWeights.
  enum class Kind : uint8_t { kForward, kBackward, kToInputs, kToWeights };

  Kind kind;
  int chunk;
  int64_t micro_batch;
  // Whether this forward pass takes turns with the next action. It then has the time of both.
  bool paired = false;
  double begin = 0, end = 0;  // in a timetable

  // The chunks that it gets a tensor from, and sends one to. Either may lie outside the model.
  int source() const {
    return kind == Kind::kToWeights ? -1 : chunk + (kind == Kind::kForward ? -1 : 1);
  }
  int target() const {
    return kind == Kind::kToWeights ? -1 : chunk + (kind == Kind::kForward ? 1 : -1);
  }
};

std::vector<PipelineAction> actions_of_stage(const PipelineShape& shape, int stage);

// Each stage's actions, which begin as soon as they can. A chunk's forward pass takes its `cost`,
// and each half of its backward pass as much. With `recomputes`, the first takes twice that.
using Timetable = std::vector<std::vector<PipelineAction>>;
Timetable timetable_of(const PipelineShape& shape, std::span<const double> costs,
                       bool recomputes = false);

// Cuts units of these costs into so many chunks, none empty, as equal as can be. See Axes::cuts.
std::vector<int> cut_by_cost(std::span<const double> costs, int chunks);

}  // namespace moiety
