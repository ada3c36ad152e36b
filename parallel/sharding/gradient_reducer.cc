#include "parallel/sharding/gradient_reducer.h"

#include <algorithm>

namespace moiety {

GradientReducer::GradientReducer(Communicator& communicator, const std::vector<Bucket>& buckets)
    : communicator_(communicator) {
  int64_t largest = 0;
  for (const Bucket& bucket : buckets) {
    order_.push_back(&bucket);
    int64_t size = 0;
    for (const Shard& shard : bucket.shards) {
      if (shard.owner != communicator.world().rank() || !shard.replicated() ||
          !shard.requires_grad())
        continue;
      size += element_count(reduce_scatter_workspace(shard.elements.size(), *shard.group));
    }
    largest = larger(largest, size);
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
  while (started_.size() < order_.size() &&
         std::ranges::all_of(order_[started_.size()]->parameters, is_ready))
    reduce_next();
}

void GradientReducer::finish() {
  while (started_.size() < order_.size()) reduce_next();
  while (!started_.empty()) started_.pop_back();  // the wait for the last covers the others
  ready_.clear();
}

void GradientReducer::reduce_next() {
  std::vector<Owned> parts;
  for (const Shard& shard : order_[started_.size()]->shards) {
    if (shard.replicated() && shard.requires_grad())
      parts.push_back({shard.gradient(), shard.owner, shard.group.get()});
  }
  started_.push_back(
      reduce_scatter(communicator_, "the reduction of gradients", parts, workspace_));
}

}  // namespace moiety
