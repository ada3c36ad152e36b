#pragma once

#include <future>

#include "launcher/data/dataset.h"
#include "parallel/comm/world.h"

namespace moiety {

// This rank's micro-batches, step by step. While one step runs, a thread reads the next.
class Feed {
 public:
  // Step t takes the samples from shift + (t - 1) · global_batch.
  Feed(const Dataset& data, const World& world, int64_t global_batch, int64_t micro_batch,
       int64_t shift = 0)
      : data_(data),
        world_(world),
        global_batch_(global_batch),
        micro_batch_(micro_batch),
        shift_(shift) {}
  Feed(const Feed&) = delete;
  Feed& operator=(const Feed&) = delete;

  // Steps count from 1, and may come in any order. It does not communicate. Bad data is refused
  // only at the step that holds it.
  std::vector<Batch> batches_of(int64_t step);
  // This rank's, in the step that it gave last.
  const std::vector<Skip>& skips() const { return skips_; }

 private:
  struct Share {
    std::vector<Batch> batches;
    std::vector<Skip> skips;
  };

  Share read(int64_t step) const;

  const Dataset& data_;
  const World& world_;
  int64_t global_batch_;
  int64_t micro_batch_;
  int64_t shift_;
  int64_t next_step_ = 0;
  std::vector<Skip> skips_;
  std::future<Share> next_;  // last, since destroying it waits for the thread
};

}  // namespace moiety
