#include "launcher/data/feed.h"

#include "launcher/data/shares.h"

namespace moiety {

std::vector<Batch> Feed::batches_of(int64_t step) {
  std::vector<Batch> batches = next_.valid() && step == next_step_ ? next_.get() : read(step);
  next_step_ = step + 1;
  next_ = std::async(std::launch::async, &Feed::read, this, next_step_);
  return batches;
}

std::vector<Batch> Feed::read(int64_t step) const {
  std::vector<Batch> batches;
  const Range samples{shift_ + (step - 1) * global_batch_, shift_ + step * global_batch_};
  for (const Range part : micro_batches_of(samples, world_, micro_batch_)) {
    batches.push_back(data_.training_batch(part));
  }
  return batches;
}

}  // namespace moiety
