#pragma once

#include <deque>

#include "parallel/sharding/buckets.h"

namespace moiety {

// Sends each shard's new value from its owner to its other holders, a little ahead of the forward
// pass that reads it.
class WeightGatherer {
 public:
  WeightGatherer(Communicator& communicator, const std::vector<Bucket>& buckets)
      : communicator_(communicator), buckets_(buckets), started_(buckets.size()) {}

  // The owners have new values of what learns or, after a move, of frozen experts too.
  void expire(bool after_move) {
    started_ = 0;
    after_move_ = after_move;
  }

  // These two cover the first `count` parameters.
  void start(size_t count);
  void wait(size_t count);

 private:
  Communicator& communicator_;
  const std::vector<Bucket>& buckets_;
  size_t started_;
  bool after_move_ = false;
  std::deque<std::pair<size_t, EventPtr>> under_way_;  // by the index of a first parameter
};

}  // namespace moiety
