#include "parallel/sharding/sharded_optimizer.h"

#include <array>

#include "parallel/experts/memory_swap.h"
#include "runtime/math/arithmetic.h"
#include "runtime/optim/host_update.h"

namespace moiety {

Memory ShardedOptimizer::memory_for_state(const Shard& shard) {
  return shard.requires_grad() ? shard.value().memory() : Memory::kHost;
}

ShardedOptimizer::ShardedOptimizer(ParameterStore& store, ExpertGroup& group)
    : store_(store), group_(group), communicator_(group.communicator()) {
  deal_shards();
  add_missing_states();
  store.set_supplier([this](size_t now, size_t next) {
    gatherer_->start(next);
    // The copy stream reads a layer's experts before the pass gets there.
    gatherer_->wait(group_.offload().offloads() ? SIZE_MAX : now);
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

void ShardedOptimizer::add_missing_states() {
  for (const Shard* shard : owned_) {
    State& state = states_[key_of(*shard)];
    const Tensor value = shard->value();
    const auto fill = [&](Tensor& tensor) {
      if (tensor.defined()) return;
      tensor = Tensor::zeros(value.device(), DType::kF32, value.shape(), memory_for_state(*shard));
    };
    if (value.dtype() != DType::kF32) fill(state.master);
    if (!shard->requires_grad()) continue;
    fill(state.means);
    fill(state.variances);
  }
}

// What the last stage had goes first, so that no moment needs the memory of both.
void ShardedOptimizer::follow_freezing() {
  group_.offload().finish();
  reducer_.reset();
  store_.release_frozen_gradients();
  for (const Shard* shard : owned_) {
    State& state = states_.at(key_of(*shard));
    if (!shard->requires_grad()) state.means = state.variances = {};
  }
  follow_values();
  group_.offload().follow_freezing();
  store_.follow_freezing();
  add_missing_states();
  reducer_.emplace(communicator_, buckets_);
}

Tensor ShardedOptimizer::weights_of(const Shard& shard) const {
  const Tensor& master = states_.at(key_of(shard)).master;
  return master.defined() ? master : shard.value();
}

AdamWTensors ShardedOptimizer::tensors_of(const Shard& shard) const {
  const State& state = states_.at(key_of(shard));
  return {weights_of(shard), shard.requires_grad() ? shard.gradient() : Tensor(), state.means,
          state.variances, state.master.defined() ? shard.value() : Tensor()};
}

void ShardedOptimizer::add_squared_norms(
    const Tensor& totals, const std::function<size_t(const Parameter&)>& total_of) const {
  std::map<int64_t, std::vector<Tensor>> gradients;
  for (const Shard* shard : owned_) {
    if (!shard->requires_grad()) continue;
    gradients[static_cast<int64_t>(total_of(*shard->parameter))].push_back(shard->gradient());
  }
  for (const auto& [index, tensors] : gradients) {
    ops::add_squares_to_total(totals.slice({index, index + 1}), tensors);
  }
}

void ShardedOptimizer::update(const std::function<AdamWStep(const Parameter&)>& step_of) {
  gatherer_->expire(false);
  std::vector<AdamWUpdate> on_host;
  for (const Shard* shard : owned_) {
    if (!shard->requires_grad()) continue;
    // The first parameter is needed at once, so it travels under the updates of the others.
    if (shard->parameter->index > 0) gatherer_->start(1);
    AdamWUpdate update{tensors_of(*shard), step_of(*shard->parameter)};
    if (shard->parameter->shape.size() == 1) update.step.weight_decay = 0;
    if (update.tensors.weights.memory() == Memory::kHost) {
      on_host.push_back(std::move(update));
    } else {
      adamw_update(update.tensors, update.step);
    }
  }
  adamw_update_from_host(on_host);
  gatherer_->wait(1);
}

void ShardedOptimizer::discard_gradients() const {
  for (const Shard* shard : owned_) {
    if (shard->requires_grad()) shard->gradient().clear();
  }
}

void ShardedOptimizer::follow_values() {
  MemorySwap trade;
  for (const Shard* shard : owned_) {
    State& state = states_.at(key_of(*shard));
    for (Tensor* tensor : {&state.master, &state.means, &state.variances})
      trade.send(*tensor, memory_for_state(*shard));
  }
  trade.finish();
}

std::vector<Slice> ShardedOptimizer::slices(StatePart part) const {
  constexpr std::array kMembers{&AdamWTensors::weights, &AdamWTensors::means,
                                &AdamWTensors::variances, &AdamWTensors::gradients};
  std::vector<Slice> result;
  for (const Shard* shard : owned_) {
    if (!shard->requires_grad() && part != StatePart::kWeights) continue;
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
