#include "runtime/autograd/parameter.h"

#include <algorithm>

#include "runtime/kernels/update.h"
#include "runtime/math/arithmetic.h"

namespace moiety {
namespace {

Range within_slot(const Parameter& parameter, Range elements) {
  const int64_t first = elements.begin % element_count(parameter.shape);
  return {first, first + elements.size()};
}

Tensor elements_of(const Parameter& parameter, const Tensor& whole, Tensor SlotStorage::* at_home,
                   Range elements) {
  if (parameter.homes.empty()) return whole.elements(elements);
  const SlotStorage& home = parameter.homes[elements.begin / element_count(parameter.shape)];
  return (home.*at_home).elements(within_slot(parameter, elements));
}

}  // namespace

void Parameter::allocate(Device& device, DType dtype) {
  Shape whole = shape;
  if (of_experts()) whole.insert(whole.begin(), slots());
  value = Tensor(device, dtype, whole);
}

Tensor Parameter::value_of(Range elements) const {
  return elements_of(*this, value, &SlotStorage::value, elements);
}

Tensor Parameter::gradient_of(Range elements) const {
  return elements_of(*this, grad, &SlotStorage::grad, elements);
}

int64_t Parameter::slot_of(int32_t expert) const {
  return std::ranges::find(experts, expert) - experts.begin();
}

std::string Parameter::key_of_expert(int32_t expert) const {
  if (!of_experts()) return name;
  const size_t last_dot = std::min(name.rfind('.'), name.size());
  return concat(name.substr(0, last_dot), ".", expert, name.substr(last_dot));
}

Slice slice_of(const Parameter& parameter, Range elements, Tensor data) {
  const int64_t slot = elements.begin / element_count(parameter.shape);
  return {&parameter, parameter.of_experts() ? parameter.experts[slot] : -1,
          within_slot(parameter, elements), std::move(data)};
}

void initialize(const Slice& slice, uint64_t seed) {
  uint64_t key = seed;
  for (const unsigned char letter : slice.key()) key = random_bits(key, letter);
  slice.data.device().compute().launch(
      ops::flat_grid(slice.data),
      kernels::Initialize{ops::flat_matrix(slice.data), slice.data.size(), slice.elements.begin,
                          key, slice.parameter->constant, slice.parameter->deviation});
}

Parameter& ParameterStore::declare(ParameterSpec spec) {
  spec.always_fp32 = spec.always_fp32 || spec.shape.size() == 1;
  return parameters_.emplace_back(Parameter{std::move(spec), parameters_.size()});
}

void ParameterStore::allocate(bool with_gradients) {
  for (Parameter& parameter : parameters_) {
    if (parameter.homes.empty()) parameter.allocate(device_, dtype_of(parameter));
  }
  if (with_gradients) follow_freezing();
}

void ParameterStore::release_frozen_gradients() {
  for (Parameter& parameter : parameters_) {
    if (parameter.requires_grad()) continue;
    parameter.grad = {};
    for (SlotStorage& home : parameter.homes) home.grad = {};
  }
}

void ParameterStore::follow_freezing() {
  for (Parameter& parameter : parameters_) {
    if (!parameter.requires_grad() || parameter.grad.defined() || !parameter.homes.empty())
      continue;
    parameter.grad = Tensor::zeros(device_, DType::kF32, parameter.value.shape());
  }
}

bool ParameterStore::any_learns(Range indices) const {
  return std::any_of(parameters_.begin() + indices.begin, parameters_.begin() + indices.end,
                     [](const Parameter& parameter) { return parameter.requires_grad(); });
}

std::vector<Slice> ParameterStore::value_slices() const {
  std::vector<Slice> slices;
  for (const Parameter& parameter : parameters_) {
    for (int64_t slot = 0; slot < parameter.slots(); ++slot) {
      if (parameter.of_experts() && parameter.experts[slot] < 0) continue;
      const Range elements = Range{0, parameter.size()}.part(slot, parameter.slots());
      slices.push_back(slice_of(parameter, elements, parameter.value_of(elements)));
    }
  }
  return slices;
}

}  // namespace moiety
