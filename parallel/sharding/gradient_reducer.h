#pragma once

#include <unordered_set>

#include "parallel/sharding/buckets.h"

namespace moiety {

// Sums each shard's gradient at its owner, in rank order so that runs repeat bit for bit, and
// clears it everywhere else. A bucket leaves as soon as backward has finished with it, but in one
// fixed order: sets of different sizes finish their gradients in different ones.
class GradientReducer {
 public:
  GradientReducer(Communicator& communicator, const std::vector<Bucket>& buckets);

  // For Tape::backward, in a step's last micro-batch.
  void gradient_ready(const Parameter& parameter);
  // Sends what is left. Later compute sees the sums.
  void finish();

 private:
  void reduce(const Bucket& bucket);
  bool owns(const Shard& shard) const { return shard.owner == communicator_.world().rank(); }

  Communicator& communicator_;
  std::vector<const Bucket*> order_;
  size_t sent_ = 0;
  std::unordered_set<const Parameter*> ready_;
  Tensor inbox_;  // one serves all buckets, since the communication stream takes them in turn
  EventPtr last_done_;
};

}  // namespace moiety
