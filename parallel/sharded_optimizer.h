#pragma once

#include "parallel/gradient_reducer.h"
#include "runtime/optim/adamw.h"

namespace moiety {

enum class StatePart : uint8_t { kWeights, kMeans, kVariances, kGradients };

// AdamW, with master weights and moments kept only for the shards that this rank owns.
class ShardedOptimizer {
 public:
  // Master weights are undefined until their slices are filled. Moments start at zero.
  ShardedOptimizer(Communicator& communicator, const ParameterStore& store,
                   const Placement& placement);

  GradientReducer& reducer() { return reducer_; }

  // Adds this rank's part of the squared gradient norm to an fp64 total, after the reduction.
  void add_squared_norm(const Tensor& total) const;

  // Updates the owned shards and sends their new values to their other holders. Parameters of
  // one dimension do not decay.
  void update(const AdamWStep& step);
  // In place of `update`, for a step that is skipped.
  void discard_gradients() const;

  // fp32. Over all ranks, the slices hold each element once. Only the weights include parameters
  // that are not trained.
  std::vector<Slice> slices(StatePart part) const;

 private:
  struct Owned {
    const Shard* shard;
    AdamWTensors tensors;
  };

  Communicator& communicator_;
  const ParameterStore& store_;
  std::vector<Bucket> buckets_;
  GradientReducer reducer_;
  std::vector<std::vector<Owned>> owned_;  // for each bucket
};

}  // namespace moiety
