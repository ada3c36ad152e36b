#include "parallel/sharding/gradient_reducer.h"

#include <algorithm>

namespace moiety {

GradientReducer::GradientReducer(Communicator& communicator, const std::vector<Bucket>& buckets)
    : communicator_(communicator) {
  int64_t largest = 0;
  for (const Bucket& bucket : buckets) {
    order_.push_back(&bucket);
    largest = larger(largest, reduction_workspace(bucket, communicator.world().rank()));
  }
  std::ranges::reverse(order_);
  std::ranges::stable_partition(
      order_, [](const Bucket* bucket) { return !is_reduced_last(*bucket->parameters.front()); });
  workspace_ = Tensor(communicator.device(), DType::kF32, {largest});
}

void GradientReducer::gradient_ready(const Parameter& parameter) {
  // An offloaded expert's gradient is still to be copied to where it is kept.
  if (parameter.kept.empty()) ready_.insert(&parameter);
  const auto is_ready = [&](const Parameter* each) {
    return !each->requires_grad() || ready_.contains(each);
  };
  while (next_ < order_.size() && std::ranges::all_of(order_[next_]->parameters, is_ready))
    reduce_next();
}

void GradientReducer::finish() {
  while (next_ < order_.size()) reduce_next();
  while (!started_.empty()) started_.pop_back();  // the wait for the last covers the others
  next_ = 0;
  ready_.clear();
}

void GradientReducer::reduce_next() {
  const Bucket& bucket = *order_[next_++];
  for (int64_t round = 0; round < bucket.rounds; ++round) {
    std::vector<Owned> parts;
    for (const Shard& shard : bucket.shards) {
      const Range part = Range{0, shard.elements.size()}.part(round, bucket.rounds);
      if (shard.replicated() && shard.requires_grad() && part.size() > 0)
        parts.push_back({shard.gradient().elements(part), shard.owner, shard.group.get()});
    }
    started_.push_back(
        reduce_scatter(communicator_, "the reduction of gradients", parts, workspace_));
  }
}

}  // namespace moiety
