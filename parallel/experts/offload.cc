#include "parallel/experts/offload.h"

#include <algorithm>
#include <numeric>

#include "parallel/experts/memory_swap.h"

namespace moiety {

std::vector<bool> ExpertOffload::busiest(std::span<const double> slot_rows) const {
  std::vector<int64_t> order(slot_rows.size());
  std::iota(order.begin(), order.end(), 0);
  // Of equals, the low slots of every layer go first, which spreads the copying over the layers.
  std::ranges::stable_sort(order, std::less<>(), [&](int64_t index) {
    return std::pair(-slot_rows[index], index % slots());
  });
  order.resize(static_cast<size_t>(share_ * static_cast<double>(order.size())));
  std::vector<bool> resident(slot_rows.size());
  for (const int64_t index : order) resident[index] = true;
  return resident;
}

void ExpertOffload::allocate(DType precision, bool with_gradients) {
  if (!offloads()) return;
  const std::vector<bool> resident = busiest(std::vector<double>(layers_.size() * slots()));
  for (size_t layer = 0; layer < layers_.size(); ++layer) {
    for (size_t which = 0; which < 2; ++which) {
      Parameter& parameter = *layers_[layer][which];
      if (layer < stages_.size()) {
        parameter.allocate(device_, precision);
      } else {
        parameter.value = layers_[layer % 2][which]->value;
      }
      const Shape flat{element_count(parameter.shape)};
      for (int64_t slot = 0; slot < slots(); ++slot) {
        const Memory memory = resident[layer * slots() + slot] ? Memory::kDevice : Memory::kHost;
        parameter.homes.push_back({Tensor(device_, precision, flat, memory), {}});
      }
    }
  }
  if (with_gradients) follow_freezing();
}

void ExpertOffload::follow_freezing() {
  if (!offloads()) return;
  for (const auto& layer : layers_) {
    for (Parameter* parameter : layer) parameter->grad = {};
  }
  std::array<std::array<Tensor, 2>, 2> staged;
  for (size_t layer = 0; layer < layers_.size(); ++layer) {
    for (size_t which = 0; which < 2; ++which) {
      Parameter& parameter = *layers_[layer][which];
      if (!parameter.requires_grad()) continue;
      Tensor& stage = staged.at(layer % 2).at(which);
      if (!stage.defined()) stage = Tensor::zeros(device_, DType::kF32, parameter.value.shape());
      parameter.grad = stage;
      for (SlotStorage& home : parameter.homes) {
        if (home.grad.defined()) continue;
        home.grad = Tensor::zeros(device_, DType::kF32, home.value.shape(), home.value.memory());
      }
    }
  }
}

void ExpertOffload::copy_slots(int layer, Tensor Parameter::* staged, Tensor SlotStorage::* home,
                               bool homeward) {
  for (const Parameter* parameter : layers_[layer]) {
    if (!(parameter->*staged).defined()) continue;
    for (int64_t slot = 0; slot < slots(); ++slot) {
      if (parameter->experts[slot] < 0) continue;
      std::byte* in_stage = (parameter->*staged).slice({slot, slot + 1}).raw();
      const Tensor& at_home = parameter->homes[slot].*home;
      device_.copying().copy(homeward ? at_home.raw() : in_stage,
                             homeward ? in_stage : at_home.raw(), at_home.bytes());
    }
  }
}

void ExpertOffload::unload(Stage& stage) {
  if (stage.has_gradients) copy_slots(stage.layer, &Parameter::grad, &SlotStorage::grad, true);
  stage = {};
}

void ExpertOffload::load(int layer, bool with_gradients) {
  Stage& stage = stages_.at(layer % 2);
  if (stage.layer == layer && (stage.has_gradients || !with_gradients)) return;
  device_.copying().wait(device_.compute().record());
  if (stage.layer != layer) {
    unload(stage);
    copy_slots(layer, &Parameter::value, &SlotStorage::value, false);
  }
  if (with_gradients) copy_slots(layer, &Parameter::grad, &SlotStorage::grad, false);
  stage = {layer, with_gradients, device_.copying().record()};
}

void ExpertOffload::use(int layer, bool with_gradients) {
  if (!offloads()) return;
  going_backward_ = going_backward_ || with_gradients;
  load(layer, with_gradients);
  const int next = going_backward_ ? layer - 1 : layer + 1;
  if (0 <= next && next < std::ssize(layers_)) load(next, going_backward_);
  device_.compute().wait(stages_.at(layer % 2).ready);
}

void ExpertOffload::prefetch_first() {
  if (offloads()) load(0, false);
}

void ExpertOffload::finish() {
  if (!offloads()) return;
  device_.copying().wait(device_.compute().record());
  for (Stage& stage : stages_) unload(stage);
  device_.compute().wait(device_.copying().record());
  going_backward_ = false;
}

void ExpertOffload::keep_busiest(std::span<const double> slot_rows) {
  if (!offloads()) return;
  finish();
  const std::vector<bool> resident = busiest(slot_rows);
  MemorySwap trade;
  for (size_t index = 0; index < resident.size(); ++index) {
    for (Parameter* parameter : layers_[index / slots()]) {
      SlotStorage& home = parameter->homes[index % slots()];
      for (Tensor* tensor : {&home.value, &home.grad})
        trade.send(*tensor, resident[index] ? Memory::kDevice : Memory::kHost);
    }
  }
  trade.finish();
}

bool ExpertOffload::is_resident(int layer, int64_t slot) const {
  return !offloads() || layers_[layer][0]->homes[slot].value.memory() == Memory::kDevice;
}

}  // namespace moiety
