#include "parallel/sharding/sharded_optimizer.h"

#include "absl/algorithm/container.h"
#include "parallel/comm/channels.h"
#include "parallel/experts/memory_swap.h"
#include "runtime/kernels/update.h"
#include "runtime/math/arithmetic.h"
#include "runtime/math/listed_sums.h"
#include "runtime/optim/offloaded_update.h"

namespace moiety {

ShardedOptimizer::ShardedOptimizer(ExpertGroup& experts, const Optimizer& optimizer)
    : experts_(experts),
      optimizer_(optimizer),
      store_(experts.store()),
      communicator_(experts.communicator()) {
  for (const auto& [lane, group] : groups_of_update(experts.layout(), experts.rank()))
    communicator_.open(lane, group);
  store_.allocate_gradients();
  assign_shards();
  add_missing_state();
}

ShardedOptimizer::Key ShardedOptimizer::key_of(const Shard& shard) {
  return {shard.parameter->index, shard.expert < 0 ? shard.elements.begin : shard.expert};
}

Memory ShardedOptimizer::memory_for_state(const Shard& shard) {
  return shard.requires_grad() ? shard.value().memory() : Memory::kHost;
}

std::vector<std::string> ShardedOptimizer::parts_of(const Parameter& parameter) const {
  std::vector<std::string> parts;
  if (parameter.requires_grad()) parts = optimizer_.state_of(parameter);
  parts.insert(parts.begin(), kWeights);
  return parts;
}

Tensor ShardedOptimizer::tensor_of(const Shard& shard, const std::string& part) const {
  if (part == kGradients) return shard.gradient();
  if (part == kWeights && shard.parameter->dtype() == DType::kF32) return shard.value();
  return states_.at(key_of(shard)).at(part);
}

void ShardedOptimizer::assign_shards() {
  buckets_ = make_buckets(experts_, optimizer_);
  int64_t workspace = 0;
  owned_.clear();
  for (const Bucket& bucket : buckets_) {
    workspace = larger(workspace, bucket.workspace());
    for (const Shard& shard : bucket.shards) {
      if (shard.owner == experts_.rank()) keep_if_sharded(*owned_.emplace_back(&shard));
    }
  }
  collectives_.emplace(communicator_, experts_.layout(), workspace);
  units_.emplace(experts_, *collectives_, buckets_);
  reducer_.emplace(experts_, *collectives_, buckets_);
  gatherer_.emplace(experts_, *collectives_, buckets_);
}

void ShardedOptimizer::keep_if_sharded(const Shard& shard) {
  Parameter& parameter = store_.all()[shard.parameter->index];
  if (!parameter.sharded || parameter.shards.contains(shard.elements.begin)) return;
  const Shape shape{shard.elements.size()};
  parameter.shards[shard.elements.begin] = {
      Tensor(store_.device(), parameter.dtype(), shape),
      parameter.requires_grad() ? Tensor::zeros(store_.device(), DType::kF32, shape) : Tensor()};
}

void ShardedOptimizer::add_missing_state() {
  for (const Shard* shard : owned_) {
    State& state = states_[key_of(*shard)];
    const Tensor value = shard->value();
    for (const std::string& part : parts_of(*shard->parameter)) {
      if (state.contains(part) || (part == kWeights && value.dtype() == DType::kF32)) continue;
      state[part] =
          Tensor::zeros(value.device(), DType::kF32, value.shape(), memory_for_state(*shard));
    }
  }
}

void ShardedOptimizer::move_state_to_values() {
  MemorySwap swap;
  for (const Shard* shard : owned_) {
    for (auto& [part, tensor] : states_.at(key_of(*shard)))
      swap.send(tensor, memory_for_state(*shard));
  }
  swap.finish();
}

// It frees before it allocates, so that no moment needs the memory of both.
void ShardedOptimizer::freeze(const std::function<bool(const Parameter&)>& is_frozen) {
  store_.flush();
  for (Parameter& parameter : store_.all()) parameter.frozen = is_frozen(parameter);
  store_.release_frozen_gradients();
  for (const Shard* shard : owned_) {
    std::erase_if(states_.at(key_of(*shard)),
                  [&](const auto& entry) { return !has_part(*shard->parameter, entry.first); });
  }
  move_state_to_values();
  store_.allocate_gradients();
  add_missing_state();
}

void ShardedOptimizer::keep_busiest_resident(std::span<const double> slot_rows) {
  if (experts_.offload() == nullptr) return;
  store_.flush();
  experts_.offload()->keep_busiest(slot_rows);
  move_state_to_values();
}

void ShardedOptimizer::backward(Tape& tape, bool is_last) {
  const Interval named(store_.device().compute(), "backward");
  const Tape::GradientReady ready = begin_reduction();
  tape.backward(is_last ? ready : nullptr);
}

Tape::GradientReady ShardedOptimizer::begin_reduction() {
  reduced_ = false;
  return [this](const Parameter& parameter) { reducer_->gradient_ready(parameter); };
}

void ShardedOptimizer::finish_reduction() {
  if (std::exchange(reduced_, true)) return;
  store_.flush();
  reducer_->finish();
}

void ShardedOptimizer::add_squared_norms(const Tensor& totals,
                                         const std::function<size_t(const Parameter&)>& total_of) {
  finish_reduction();
  std::vector<std::vector<Tensor>> gradients(totals.size());
  for (const Shard* shard : owned_) {
    if (shard->requires_grad())
      gradients.at(total_of(*shard->parameter)).push_back(shard->gradient());
  }
  ops::add_squares_to_totals(totals, gradients);
}

void ShardedOptimizer::update(const std::function<UpdateStep(const Parameter&)>& step_of) {
  finish_reduction();
  store_.flush();
  reduced_ = false;
  gatherer_->expire(false);
  std::vector<Update> first;
  std::vector<Update> later;
  std::vector<Update> offloaded;
  for (const Shard* shard : owned_) {
    if (!shard->requires_grad()) continue;
    const Parameter& parameter = *shard->parameter;
    const Tensor value = shard->value();
    Update update{.parameter = &parameter,
                  .step = step_of(parameter),
                  .weights = tensor_of(*shard, kWeights),
                  .gradients = shard->gradient(),
                  .copy = value.dtype() == DType::kF32 ? Tensor() : value,
                  .state = {}};
    for (const std::string& part : optimizer_.state_of(parameter))
      update.state.push_back(tensor_of(*shard, part));
    if (parameter.shape.size() == 1) update.step.weight_decay = 0;
    const bool on_host = update.weights.memory() == Memory::kHost;
    const bool is_urgent = parameter.index == 0 && shard->replicated();
    (on_host ? offloaded : is_urgent ? first : later).push_back(std::move(update));
  }
  // The embedding is needed first, so it is all-gathered under the updates of the others.
  optimizer_.apply(first);
  if (store_.all().front().kept.empty()) gatherer_->start_through(0);
  optimizer_.apply(later);
  apply_offloaded(optimizer_, offloaded, experts_.options().offloaded_batch_bytes);
  gatherer_->start_through(0);
  gatherer_->acquire(store_.all().front(), false);
}

void ShardedOptimizer::scale_weights(const Parameter& parameter, Range elements, float factor) {
  for (const Shard* shard : owned_) {
    if (shard->parameter != &parameter || !shard->requires_grad()) continue;
    const auto [begin, end] = shard->elements;
    const Range own{larger(elements.begin, begin) - begin, smaller(elements.end, end) - begin};
    if (own.size() <= 0) continue;
    const Tensor value = shard->value().elements(own);
    store_.device().compute().launch(
        ops::flat_grid(value),
        kernels::ScaleWeights{tensor_of(*shard, kWeights).elements(own).data<float>(),
                              value.dtype() == DType::kF32 ? Matrix() : ops::flat_matrix(value),
                              own.size(), factor});
  }
}

void ShardedOptimizer::discard_gradients() {
  finish_reduction();
  reduced_ = false;
  ops::ListedSums gradients;
  for (const Shard* shard : owned_) {
    if (shard->requires_grad()) gradients.clear(shard->gradient());
  }
  gradients.upload(store_.device());
  gradients.launch(store_.device().compute());
}

std::vector<std::string> ShardedOptimizer::saved_parts() const {
  std::vector<std::string> parts{kWeights};
  for (const Parameter& parameter : store_.all()) {
    if (!parameter.trained) continue;
    for (const std::string& part : optimizer_.state_of(parameter)) {
      if (!absl::c_linear_search(parts, part)) parts.push_back(part);
    }
  }
  return parts;
}

bool ShardedOptimizer::has_part(const Parameter& parameter, const std::string& part) const {
  if (parameter.in_base) return false;
  return part == kGradients ? parameter.requires_grad()
                            : absl::c_linear_search(parts_of(parameter), part);
}

std::vector<Slice> ShardedOptimizer::slices(const std::string& part) const {
  std::vector<Slice> result;
  for (const Shard* shard : owned_) {
    if (has_part(*shard->parameter, part))
      result.push_back(slice_of(*shard->parameter, shard->elements, tensor_of(*shard, part)));
  }
  if (part != kWeights || experts_.rank() != experts_.layout().stage(experts_.stage()).begin)
    return result;
  for (const Parameter& parameter : store_.all()) {
    const Range all{0, parameter.size()};
    if (parameter.held && !parameter.trained && !parameter.in_base)
      result.push_back(slice_of(parameter, all, parameter.stored(all).value));
  }
  return result;
}

}  // namespace moiety
