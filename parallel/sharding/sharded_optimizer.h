#pragma once

#include <map>

#include "parallel/sharding/gradient_reducer.h"
#include "parallel/sharding/weight_gatherer.h"
#include "runtime/optim/adamw.h"

namespace moiety {

enum class StatePart : uint8_t { kWeights, kMeans, kVariances, kGradients };

// AdamW, with master weights and moments kept only for the shards that this rank owns. They live
// where the shard's value does: on the device or on the host. A frozen shard has no moments, and
// its master, which keeps the bits that bf16 lacks, waits on the host.
class ShardedOptimizer {
 public:
  // Master weights are undefined until their slices are filled. Moments start at zero.
  ShardedOptimizer(ParameterStore& store, ExpertGroup& group);
  ~ShardedOptimizer();
  ShardedOptimizer(const ShardedOptimizer&) = delete;
  ShardedOptimizer& operator=(const ShardedOptimizer&) = delete;

  GradientReducer& reducer() { return *reducer_; }

  // After parameters have been frozen or thawed, which must wait until every value has been asked
  // for. Gradients and moments of the first are released, and those of the second start at zero.
  void follow_freezing();

  // After the reduction: adds this rank's part of each parameter's squared gradient norm to the
  // fp64 total that `total_of` picks.
  void add_squared_norms(const Tensor& totals,
                         const std::function<size_t(const Parameter&)>& total_of) const;

  // Updates the owned shards. Their other holders get the new values as the next pass asks the
  // store for them. Parameters of one dimension do not decay.
  void update(const std::function<AdamWStep(const Parameter&)>& step_of);
  void update(const AdamWStep& step) {
    update([&](const Parameter&) { return step; });
  }
  // In place of `update`, for a step that is skipped.
  void discard_gradients() const;

  // Between steps, on all ranks together: gives each layer its placement, with the weights and
  // moments of the experts that change hands. Returns how many did.
  int64_t move_experts(const std::vector<ExpertPlacement>& placements);
  // After ExpertOffload::keep_busiest.
  void follow_values();

  // fp32. Over all ranks, the slices hold each element once. Only the weights include parameters
  // that do not learn.
  std::vector<Slice> slices(StatePart part) const;

 private:
  struct State {
    Tensor master;  // undefined if the value is fp32
    Tensor means, variances;
  };
  // A parameter's index, and an expert or else the shard's first element.
  using Key = std::pair<size_t, int64_t>;

  static Key key_of(const Shard& shard);
  static Memory memory_for_state(const Shard& shard);
  void deal_shards();
  void add_missing_states();
  Tensor weights_of(const Shard& shard) const;
  AdamWTensors tensors_of(const Shard& shard) const;
  int64_t move_layer(int layer, const ExpertPlacement& placement);

  ParameterStore& store_;
  ExpertGroup& group_;
  Communicator& communicator_;
  std::vector<Bucket> buckets_;
  std::vector<const Shard*> owned_;
  std::map<Key, State> states_;
  std::optional<GradientReducer> reducer_;
  std::optional<WeightGatherer> gatherer_;
};

}  // namespace moiety
