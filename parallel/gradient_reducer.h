#pragma once

#include <unordered_map>

#include "parallel/communicator.h"
#include "parallel/sharding.h"

namespace moiety {

// Sums each shard's gradient at its owner, in rank order so that runs repeat bit for bit, and
// clears it everywhere else. A bucket leaves as soon as backward has finished with it.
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
  const std::vector<Bucket>& buckets_;
  std::unordered_map<const Parameter*, std::vector<size_t>> buckets_of_;
  std::vector<size_t> ready_counts_;
  Tensor inbox_;  // one serves all buckets, since the communication stream takes them in turn
  EventPtr last_done_;
};

}  // namespace moiety
