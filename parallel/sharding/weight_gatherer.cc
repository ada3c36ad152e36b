#include "parallel/sharding/weight_gatherer.h"

namespace moiety {

void WeightGatherer::start(size_t count) {
  const int rank = communicator_.world().rank();
  for (; started_ < buckets_.size(); ++started_) {
    const Bucket& bucket = buckets_[started_];
    if (bucket.parameters.front()->index >= count) return;
    Exchange exchange{"the gathering of weights"};
    for (const Shard& shard : bucket.shards) {
      if (!shard.requires_grad() && !(after_move_ && shard.parameter->of_experts())) continue;
      if (shard.owner != rank) {
        exchange.receive(shard.owner, shard.value());
        continue;
      }
      for (const int holder : *shard.holders) {
        if (holder != rank) exchange.send(holder, shard.value());
      }
    }
    if (exchange.sends.empty() && exchange.receives.empty()) continue;
    under_way_.emplace_back(bucket.parameters.front()->index, communicator_.start(exchange));
  }
}

void WeightGatherer::wait(size_t count) {
  start(count);
  EventPtr last;
  for (; !under_way_.empty() && under_way_.front().first < count; under_way_.pop_front()) {
    last = under_way_.front().second;
  }
  if (last) communicator_.wait(last);
}

}  // namespace moiety
