#pragma once

#include "launcher/data/dataset.h"
#include "launcher/train/shares.h"

namespace moiety {

// This rank's micro-batches, step by step.
class Feed {
 public:
  Feed(const Dataset& data, const World& world, int64_t global_batch, int64_t micro_batch)
      : data_(data), world_(world), global_batch_(global_batch), micro_batch_(micro_batch) {}

  // Steps count from 1. It does not communicate.
  std::vector<Batch> batches_of(int64_t step) {
    std::vector<Batch> batches;
    const Range samples{(step - 1) * global_batch_, step * global_batch_};
    for (const Range part : micro_batches_of(samples, world_, micro_batch_)) {
      batches.push_back(data_.training_batch(part));
    }
    return batches;
  }

 private:
  const Dataset& data_;
  const World& world_;
  int64_t global_batch_;
  int64_t micro_batch_;
};

}  // namespace moiety
