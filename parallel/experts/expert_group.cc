#include "parallel/experts/expert_group.h"

#include <set>
#include <utility>

#include "runtime/kernels/dispatch.h"

namespace moiety {
namespace {

// Relaying saves traffic if the set spans hosts and some host has several of its ranks.
bool relays(const ExpertLayout& layout, int rank) {
  const Range set = layout.ep_group_of(rank);
  std::set<int> hosts;
  for (auto other = static_cast<int>(set.begin); other < set.end; ++other) {
    hosts.insert(layout.host_of(other));
  }
  return hosts.size() > 1 && std::ssize(hosts) < set.size();
}

// An odd step near the golden ratio visits every part, and spreads any run of them evenly. A few
// tokens in a row are then divided in the right proportions too.
int64_t spread(int64_t part) { return part * 159 % kShareParts; }

}  // namespace

ExpertGroup::ExpertGroup(Communicator& communicator, ExpertLayout layout,
                         const ExecutionOptions& options)
    : communicator_(communicator),
      layout_(std::move(layout)),
      options_(options),
      direct_(AllToAllStage::direct(communicator, layout_)),
      offload_(communicator.device(), options.resident_share) {
  if (!relays(layout_, rank())) return;
  relay_.emplace(AllToAllStage::between_hosts(communicator, layout_));
  fan_out_.emplace(AllToAllStage::within_host(communicator, layout_));
}

int ExpertGroup::add_layer(Parameter& up, Parameter& down) {
  const int layer = layers();
  layers_.push_back({up, down});
  layers_.back().slot_rows.resize(layout_.slots_of(rank()));
  up.layer = down.layer = layer;
  set_placement(layer, ExpertPlacement::even(layout_));
  offload_.add_layer(up, down);
  return layer;
}

ops::ExpertWeights ExpertGroup::weights(int layer) const {
  return {&layers_[layer].up, &layers_[layer].down,
          options_.recompute == ExecutionOptions::Recompute::kExperts};
}

void ExpertGroup::set_placement(int layer, ExpertPlacement placement) {
  const Range set = layout_.ep_group_of(rank());
  std::vector<int32_t> table(int64_t{layout_.experts()} * kShareParts);
  std::vector<int64_t> parts_given(layout_.experts());
  int32_t destination = 0;
  for (int64_t holder = set.begin; holder < set.end; ++holder) {
    for (const Slot& slot : placement.slots[holder]) {
      for (int32_t part = 0; part < slot.parts; ++part) {
        table[int64_t{slot.expert} * kShareParts + spread(parts_given[slot.expert]++)] =
            destination;
      }
      ++destination;
    }
  }
  Layer& changed = layers_[layer];
  changed.destination_table = Tensor::from_host(communicator_.device(), table);
  changed.up.experts = changed.down.experts = placement.experts_of(rank());
  changed.placement = std::move(placement);
}

Tensor ExpertGroup::destinations(int layer, const Tensor& choices) const {
  Tensor result = choices.like();
  choices.device().compute().launch(
      choices.grid(), kernels::ChooseDestinations{
                          choices.data<int32_t>(), layers_[layer].destination_table.data<int32_t>(),
                          result.data<int32_t>(), static_cast<int32_t>(choices.width()),
                          kShareParts, static_cast<int32_t>(spread(rank()))});
  return result;
}

void ExpertGroup::add_slot_rows(int layer, const std::vector<int64_t>& rows) {
  for (size_t slot = 0; slot < rows.size(); ++slot) {
    layers_[layer].slot_rows[slot] += static_cast<double>(rows[slot]);
  }
}

std::vector<double> ExpertGroup::take_slot_rows(int layer) {
  std::vector<double>& rows = layers_[layer].slot_rows;
  return std::exchange(rows, std::vector<double>(rows.size()));
}

}  // namespace moiety
