#include "parallel/sharding/gradient_reducer.h"

#include <algorithm>
#include <utility>

#include "runtime/kernels/sums.h"

namespace moiety {
namespace {

// One aligned row for each holder's contribution.
Shape inbox_shape(const Shard& shard) {
  return {std::ssize(*shard.holders), round_up(shard.elements.size(), 64)};
}

}  // namespace

GradientReducer::GradientReducer(Communicator& communicator, const std::vector<Bucket>& buckets)
    : communicator_(communicator) {
  int64_t largest = 0;
  for (const Bucket& bucket : buckets) {
    order_.push_back(&bucket);
    int64_t size = 0;
    for (const Shard& shard : bucket.shards) {
      if (owns(shard) && shard.replicated() && shard.requires_grad())
        size += element_count(inbox_shape(shard));
    }
    largest = larger(largest, size);
  }
  std::ranges::reverse(order_);
  std::ranges::stable_partition(
      order_, [](const Bucket* bucket) { return !bucket->parameters.front()->late; });
  inbox_ = Tensor(communicator.device(), DType::kF32, {largest});
}

void GradientReducer::gradient_ready(const Parameter& parameter) {
  ready_.insert(&parameter);
  const auto is_ready = [&](const Parameter* each) {
    return !each->requires_grad() || ready_.contains(each);
  };
  while (sent_ < order_.size() && std::ranges::all_of(order_[sent_]->parameters, is_ready)) {
    reduce(*order_[sent_++]);
  }
}

void GradientReducer::finish() {
  while (sent_ < order_.size()) reduce(*order_[sent_++]);
  sent_ = 0;
  ready_.clear();
  if (last_done_) communicator_.wait(std::exchange(last_done_, nullptr));
}

void GradientReducer::reduce(const Bucket& bucket) {
  Exchange exchange{"the reduction of gradients"};
  std::vector<std::pair<Tensor, Tensor>> sums;  // the contributions, and where their sum goes
  std::vector<Tensor> given_away;
  int64_t used = 0;
  for (const Shard& shard : bucket.shards) {
    if (!shard.replicated() || !shard.requires_grad()) continue;
    const Tensor gradient = shard.gradient();
    exchange.send(shard.owner, gradient);
    if (!owns(shard)) {
      given_away.push_back(gradient);
      continue;
    }
    const Shape shape = inbox_shape(shard);
    const Tensor rows = inbox_.slice({used, used + element_count(shape)}).reshaped(shape);
    used += rows.size();
    for (int64_t row = 0; row < rows.rows(); ++row) {
      exchange.receive((*shard.holders)[row],
                       rows.slice({row, row + 1}).elements({0, gradient.size()}));
    }
    sums.emplace_back(rows, gradient);
  }
  if (exchange.sends.empty()) return;

  last_done_ = communicator_.start([&](Stream& stream) {
    communicator_.exchange(exchange);
    for (const auto& [rows, sum] : sums) {
      stream.launch({divide_up(sum.size(), kernels::kFlatWidth), kernels::kFlatWidth},
                    kernels::SumSegments{rows.matrix(), sum.matrix(), nullptr, rows.rows(), 1,
                                         sum.size(), kernels::kFlatWidth, false});
    }
    for (const Tensor& gradient : given_away)
      stream.fill_bytes(gradient.raw(), 0, gradient.bytes());
  });
}

}  // namespace moiety
