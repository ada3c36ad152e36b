#include "parallel/sharded_optimizer.h"

#include <array>

#include "runtime/ops/arithmetic.h"

namespace moiety {
namespace {

AdamWTensors make_state(const Shard& shard) {
  const Tensor value = shard.parameter->value.elements(shard.elements);
  const Tensor gradients = shard.parameter->grad.elements(shard.elements);
  const auto zeros = [&] { return Tensor::zeros(value.device(), DType::kF32, value.shape()); };
  const bool is_master = value.dtype() == DType::kF32;
  return {is_master ? value : gradients.like(), gradients, zeros(), zeros(),
          is_master ? Tensor() : value};
}

Exchange new_values(const Bucket& bucket, int rank) {
  Exchange exchange{"the gathering of weights"};
  for (const Shard& shard : bucket.shards) {
    const Tensor value = shard.parameter->value.elements(shard.elements);
    if (shard.owner != rank) {
      exchange.receive(shard.owner, value);
      continue;
    }
    for (const int holder : *shard.holders) {
      if (holder != rank) exchange.send(holder, value);
    }
  }
  return exchange;
}

}  // namespace

ShardedOptimizer::ShardedOptimizer(Communicator& communicator, const ParameterStore& store,
                                   const Placement& placement)
    : communicator_(communicator),
      store_(store),
      buckets_(
          make_buckets(store, placement, communicator.world().rank(), communicator.world().size())),
      reducer_(communicator, buckets_) {
  for (const Bucket& bucket : buckets_) {
    std::vector<Owned>& owned = owned_.emplace_back();
    for (const Shard& shard : bucket.shards) {
      if (shard.owner == communicator.world().rank()) owned.push_back({&shard, make_state(shard)});
    }
  }
}

void ShardedOptimizer::add_squared_norm(const Tensor& total) const {
  std::vector<Tensor> gradients;
  for (const std::vector<Owned>& bucket : owned_) {
    for (const Owned& owned : bucket) gradients.push_back(owned.tensors.gradients);
  }
  ops::add_squares_to_total(total, gradients);
}

void ShardedOptimizer::update(const AdamWStep& step) {
  EventPtr last_done;
  for (size_t index = 0; index < buckets_.size(); ++index) {
    for (const Owned& owned : owned_[index]) {
      AdamWStep own_step = step;
      if (owned.shard->parameter->shape.size() == 1) own_step.weight_decay = 0;
      adamw_update(owned.tensors, own_step);
    }
    const Exchange exchange = new_values(buckets_[index], communicator_.world().rank());
    if (!exchange.sends.empty() || !exchange.receives.empty()) {
      last_done = communicator_.start(exchange);
    }
  }
  if (last_done) communicator_.wait(last_done);
}

void ShardedOptimizer::discard_gradients() const {
  for (const std::vector<Owned>& bucket : owned_) {
    for (const Owned& owned : bucket) owned.tensors.gradients.clear();
  }
}

std::vector<Slice> ShardedOptimizer::slices(StatePart part) const {
  constexpr std::array kMembers{&AdamWTensors::weights, &AdamWTensors::means,
                                &AdamWTensors::variances, &AdamWTensors::gradients};
  std::vector<Slice> result;
  for (const std::vector<Owned>& bucket : owned_) {
    for (const Owned& owned : bucket) {
      append_slices(*owned.shard->parameter, owned.shard->elements,
                    owned.tensors.*kMembers.at(static_cast<size_t>(part)), result);
    }
  }
  if (part == StatePart::kWeights && communicator_.world().leads()) {
    for (const Parameter& parameter : store_.all()) {
      if (!parameter.trained)
        append_slices(parameter, {0, parameter.size()}, parameter.value, result);
    }
  }
  return result;
}

}  // namespace moiety
