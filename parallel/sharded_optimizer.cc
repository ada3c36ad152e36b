#include "parallel/sharded_optimizer.h"

#include <array>

#include "runtime/ops/arithmetic.h"
#include "runtime/optim/host_update.h"

namespace moiety {

ShardedOptimizer::ShardedOptimizer(ParameterStore& store, ExpertGroup& group)
    : store_(store), group_(group), communicator_(group.communicator()) {
  deal_shards();
  for (const Shard* shard : owned_) {
    const Tensor value = shard->value();
    const auto zeros = [&] {
      return Tensor::zeros(value.device(), DType::kF32, value.shape(), value.memory());
    };
    states_[key_of(*shard)] = {value.dtype() == DType::kF32 ? Tensor() : zeros(), zeros(), zeros()};
  }
  store.set_supplier([this](size_t now, size_t next) {
    gatherer_->start(next);
    // The copy stream reads a layer's experts before the pass gets there.
    gatherer_->wait(group_.residency().offloads() ? SIZE_MAX : now);
  });
}

ShardedOptimizer::~ShardedOptimizer() { store_.set_supplier(nullptr); }

ShardedOptimizer::Key ShardedOptimizer::key_of(const Shard& shard) {
  return {shard.parameter->index, shard.expert < 0 ? shard.elements.begin : shard.expert};
}

void ShardedOptimizer::deal_shards() {
  buckets_ = make_buckets(store_, group_);
  reducer_.emplace(communicator_, buckets_);
  gatherer_.emplace(communicator_, buckets_);
  owned_.clear();
  for (const Bucket& bucket : buckets_) {
    for (const Shard& shard : bucket.shards) {
      if (shard.owner == communicator_.world().rank()) owned_.push_back(&shard);
    }
  }
}

AdamWTensors ShardedOptimizer::tensors_of(const Shard& shard) const {
  const State& state = states_.at(key_of(shard));
  const bool has_master = state.master.defined();
  return {has_master ? state.master : shard.value(), shard.gradient(), state.means, state.variances,
          has_master ? shard.value() : Tensor()};
}

void ShardedOptimizer::add_squared_norm(const Tensor& total) const {
  std::vector<Tensor> gradients;
  for (const Shard* shard : owned_) gradients.push_back(shard->gradient());
  ops::add_squares_to_total(total, gradients);
}

void ShardedOptimizer::update(const AdamWStep& step) {
  gatherer_->expire();
  std::vector<AdamWTensors> on_host;
  for (const Shard* shard : owned_) {
    // The first parameter is needed at once, so it travels under the updates of the others.
    if (shard->parameter->index > 0) gatherer_->start(1);
    AdamWTensors tensors = tensors_of(*shard);
    if (tensors.weights.memory() == Memory::kHost) {
      on_host.push_back(std::move(tensors));
      continue;
    }
    AdamWStep own_step = step;
    if (shard->parameter->shape.size() == 1) own_step.weight_decay = 0;
    adamw_update(tensors, own_step);
  }
  adamw_update_from_host(on_host, step);
  gatherer_->wait(1);
}

void ShardedOptimizer::discard_gradients() const {
  for (const Shard* shard : owned_) shard->gradient().clear();
}

void ShardedOptimizer::follow_values() {
  for (const Memory memory : {Memory::kHost, Memory::kDevice}) {
    for (const Shard* shard : owned_) {
      if (shard->value().memory() != memory) continue;
      State& state = states_.at(key_of(*shard));
      state = {state.master.moved_to(memory), state.means.moved_to(memory),
               state.variances.moved_to(memory)};
    }
  }
}

std::vector<Slice> ShardedOptimizer::slices(StatePart part) const {
  constexpr std::array kMembers{&AdamWTensors::weights, &AdamWTensors::means,
                                &AdamWTensors::variances, &AdamWTensors::gradients};
  std::vector<Slice> result;
  for (const Shard* shard : owned_) {
    result.push_back(slice_of(*shard->parameter, shard->elements,
                              tensors_of(*shard).*kMembers.at(static_cast<size_t>(part))));
  }
  if (part != StatePart::kWeights || !communicator_.world().leads()) return result;
  for (const Parameter& parameter : store_.all()) {
    const Range all{0, parameter.size()};
    if (!parameter.trained) result.push_back(slice_of(parameter, all, parameter.value_of(all)));
  }
  return result;
}

}  // namespace moiety
