#include "parallel/experts/expert_group.h"

#include <utility>

#include "parallel/comm/channels.h"
#include "runtime/kernels/dispatch.h"

namespace moiety {
namespace {

// An odd step near the golden ratio visits every part, and spreads any run of them evenly. A few
// tokens in a row are then divided in the right proportions too.
int64_t spread(int64_t part) { return part * 159 % kShareParts; }

// Vectors and routers are small, and losses read the first and last units outside any lease.
bool can_be_sharded(const Parameter& parameter) {
  return parameter.held && parameter.trained && parameter.hidden && parameter.unit > 0;
}

}  // namespace

void assign_to_stage(ParameterStore& store, const Axes& axes, int stage) {
  for (Parameter& each : store.all()) {
    each.held =
        axes.stage_of_unit(each.unit) == stage || (each.read_by_head && stage == axes.pipeline - 1);
    each.sharded = axes.shards_weights && !each.of_experts() && can_be_sharded(each);
  }
}

ExpertGroup::ExpertGroup(Communicator& communicator, ParameterStore& store, ExpertLayout layout,
                         const ExecutionOptions& options)
    : communicator_(communicator),
      store_(store),
      layout_(std::move(layout)),
      options_(options),
      direct_(communicator, layout_, false) {
  if (relays_tokens(layout_, rank())) relayed_.emplace(communicator, layout_, true);
  for (const auto& [lane, group] : groups_of_passes(layout_, rank()))
    communicator.open(lane, group);
  communicator.expect_traffic(always_communicates());
  assign_to_stage(store, layout_.axes(), stage());
  const bool offloads = options.resident_share < 1;
  const bool shards =
      layout_.axes().shards_weights && layout_.ep_groups_in_stage() > 1 && !offloads;
  for (Parameter& parameter : store.all()) {
    if (!parameter.of_experts()) continue;
    require(parameter.placement.experts == layout_.experts(), parameter.name,
            " does not have the layout's experts");
    parameter.sharded = shards && can_be_sharded(parameter);
    parameters_.resize(larger(layers(), parameter.placement.layer + 1));
    parameters_[parameter.placement.layer].push_back(&parameter);
  }
  placements_.resize(layers());
  destination_tables_.resize(layers());
  recent_bytes_.resize(layers());
  std::vector<ExpertParameters> held;
  const ExpertPlacement even = ExpertPlacement::even(layout_);
  for (int layer = 0; layer < layers(); ++layer) {
    set_placement(layer, even);
    if (stage_of_layer(layer) == stage()) held.push_back(parameters_[layer]);
  }
  if (offloads && !held.empty())
    offload_ = std::make_unique<ExpertOffload>(store, std::move(held), options.resident_share);
}

bool ExpertGroup::always_communicates() const {
  const Axes& axes = layout_.axes();
  return !alone() || axes.pipeline > 1 || axes.context > 1 || axes.shards_weights;
}

void ExpertGroup::set_placement(int layer, ExpertPlacement placement) {
  std::vector<int32_t> table(int64_t{layout_.experts()} * kShareParts);
  std::vector<int64_t> parts_given(layout_.experts());
  int32_t destination = 0;
  for (const int peer : layout_.expert_parallel_group(rank())) {
    for (const Slot& slot : placement.slots[peer]) {
      for (int32_t part = 0; part < slot.parts; ++part) {
        table[int64_t{slot.expert} * kShareParts + spread(parts_given[slot.expert]++)] =
            destination;
      }
      ++destination;
    }
  }
  destination_tables_[layer] = Tensor::from_host(communicator_.device(), table);
  for (Parameter* parameter : parameters_[layer])
    parameter->placement.slots = placement.experts_of(rank());
  placements_[layer] = std::move(placement);
}

Tensor ExpertGroup::destinations(const Parameter& experts, const Tensor& choices) const {
  const Tensor& table = destination_tables_.at(experts.placement.layer);
  Tensor result = choices.like();
  choices.device().compute().launch(
      choices.grid(),
      kernels::ChooseDestinations{choices.data<int32_t>(), table.data<int32_t>(),
                                  result.data<int32_t>(), static_cast<int32_t>(choices.width()),
                                  kShareParts, static_cast<int32_t>(spread(rank()))});
  return result;
}

}  // namespace moiety
