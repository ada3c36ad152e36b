// The part of ShardedOptimizer that takes experts from one placement to another. Only owned state
// moves: the new holders then gather the values as they would after any update.
#include <algorithm>
#include <array>
#include <utility>

#include "parallel/sharding/sharded_optimizer.h"
#include "runtime/math/arithmetic.h"

namespace moiety {
namespace {

using MovedTensors = std::array<Tensor, 3>;  // weights and, unless frozen, means and variances

// Empty if the rank is not a holder.
Range owned_stretch(const Parameter& parameter, const std::vector<int>& holders, int rank) {
  return stretch_of(parameter, std::ranges::find(holders, rank) - holders.begin(),
                    std::ssize(holders));
}

// Calls post(peer, tensor) for the parts of this rank's stretch that `others` own.
void each_overlap(const Parameter& parameter, Range own, const MovedTensors& tensors,
                  const std::vector<int>& others, const auto& post) {
  for (const int peer : others) {
    const Range theirs = owned_stretch(parameter, others, peer);
    const Range both{larger(own.begin, theirs.begin) - own.begin,
                     smaller(own.end, theirs.end) - own.begin};
    if (both.size() <= 0) continue;
    for (const Tensor& tensor : tensors) {
      if (tensor.defined()) post(peer, tensor.elements(both));
    }
  }
}

Shard shard_of(const Parameter& parameter, int32_t expert, Range stretch, int rank) {
  const int64_t first = parameter.slot_of(expert) * element_count(parameter.shape);
  return {&parameter, expert, {first + stretch.begin, first + stretch.end}, rank, nullptr};
}

}  // namespace

int64_t ShardedOptimizer::move_layer(int layer, const ExpertPlacement& placement) {
  struct Arrival {
    const Parameter* parameter;
    int32_t expert;
    Range stretch;
    MovedTensors tensors;
  };
  const int rank = communicator_.world().rank();
  const auto before = group_.placement(layer).holders(group_.layout().experts());
  const auto after = placement.holders(group_.layout().experts());
  Exchange exchange{"the moving of experts"};
  std::vector<MovedTensors> leaving;
  std::vector<Arrival> arriving;
  int64_t moved = 0;
  for (int32_t expert = 0; expert < std::ssize(before); ++expert) {
    if (before[expert] == after[expert]) continue;
    ++moved;
    for (const Parameter* parameter : {group_.weights(layer).up, group_.weights(layer).down}) {
      if (const Range old = owned_stretch(*parameter, before[expert], rank); old.size() > 0) {
        const Shard shard = shard_of(*parameter, expert, old, rank);
        const State& state = states_.at(key_of(shard));
        leaving.push_back({weights_of(shard), state.means, state.variances});
        states_.erase(key_of(shard));
        each_overlap(*parameter, old, leaving.back(), after[expert],
                     [&](int peer, const Tensor& part) { exchange.send(peer, part); });
      }
      if (const Range own = owned_stretch(*parameter, after[expert], rank); own.size() > 0) {
        // Not straight into the slot, whose last expert may still be on its way out.
        const Memory memory = group_.offload().offloads() ? Memory::kHost : Memory::kDevice;
        const auto fresh = [&] {
          return Tensor(store_.device(), DType::kF32, {own.size()}, memory);
        };
        arriving.push_back({parameter, expert, own,
                            parameter->requires_grad() ? MovedTensors{fresh(), fresh(), fresh()}
                                                       : MovedTensors{fresh()}});
        each_overlap(*parameter, own, arriving.back().tensors, before[expert],
                     [&](int peer, const Tensor& part) { exchange.receive(peer, part); });
      }
    }
  }
  communicator_.wait(communicator_.start(exchange));

  group_.set_placement(layer, placement);
  leaving.clear();
  for (Arrival& arrival : arriving) {
    const Shard shard = shard_of(*arrival.parameter, arrival.expert, arrival.stretch, rank);
    const auto [weights, means, variances] = std::exchange(arrival.tensors, {});
    ops::convert_into(shard.value(), weights);
    const Memory memory = memory_for_state(shard);
    states_[key_of(shard)] = {
        shard.value().dtype() == DType::kF32 ? Tensor() : weights.moved_to(memory),
        means.moved_to(memory), variances.moved_to(memory)};
  }
  return moved;
}

int64_t ShardedOptimizer::move_experts(const std::vector<ExpertPlacement>& placements) {
  group_.offload().finish();
  int64_t moved = 0;
  for (int layer = 0; layer < group_.layers(); ++layer) {
    if (placements[layer] != group_.placement(layer)) moved += move_layer(layer, placements[layer]);
  }
  if (moved == 0) return 0;
  deal_shards();
  follow_values();
  gatherer_->expire(true);
  return moved;
}

}  // namespace moiety
