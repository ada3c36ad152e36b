#include "parallel/experts/expert_group.h"

#include <set>
#include <utility>

#include "runtime/kernels/dispatch.h"

namespace moiety {
namespace {

// Relaying saves traffic if the group spans hosts and some host has several of its ranks.
bool relays(const Mesh& mesh, int rank) {
  std::set<int> hosts;
  for (const int other : mesh.expert_parallel_group(rank)) hosts.insert(mesh.host_of(other));
  return hosts.size() > 1 && std::ssize(hosts) < mesh.ep_group_of(rank).size();
}

// An odd step near the golden ratio visits every part, and spreads any run of them evenly. A few
// tokens in a row are then divided in the right proportions too.
int64_t spread(int64_t part) { return part * 159 % kShareParts; }

}  // namespace

ExpertGroup::ExpertGroup(Communicator& communicator, ParameterStore& store, ExpertLayout layout,
                         const ExecutionOptions& options)
    : communicator_(communicator),
      store_(store),
      layout_(std::move(layout)),
      options_(options),
      direct_(AllToAllStage::direct(communicator, layout_)) {
  if (relays(layout_, rank())) {
    between_hosts_.emplace(AllToAllStage::between_hosts(communicator, layout_));
    within_host_.emplace(AllToAllStage::within_host(communicator, layout_));
  }

  for (Parameter& parameter : store.all()) {
    if (!parameter.of_experts()) continue;
    require(parameter.placement.experts == layout_.experts(), parameter.name,
            " does not have the layout's experts");
    parameters_.resize(larger(layers(), parameter.placement.layer + 1));
    parameters_[parameter.placement.layer].push_back(&parameter);
  }
  placements_.resize(layers());
  destination_tables_.resize(layers());
  for (int layer = 0; layer < layers(); ++layer)
    set_placement(layer, ExpertPlacement::even(layout_));
  if (options.resident_share < 1 && layers() > 0)
    offload_ = std::make_unique<ExpertOffload>(store, parameters_, options.resident_share);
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
