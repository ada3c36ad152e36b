#include "runtime/autograd/parameter.h"

#include "runtime/kernels/update.h"
#include "runtime/ops/arithmetic.h"

namespace moiety {

std::string Parameter::key_of_expert(int32_t expert) const {
  if (!of_experts()) return name;
  const size_t last_dot = name.rfind('.');
  return concat(name.substr(0, last_dot), ".", expert, name.substr(last_dot));
}

void append_slices(const Parameter& parameter, Range elements, const Tensor& data,
                   std::vector<Slice>& slices) {
  const int64_t slot_size = element_count(parameter.shape);
  for (int64_t first = elements.begin; first < elements.end;) {
    const int64_t slot = first / slot_size;
    const int64_t end = smaller(elements.end, (slot + 1) * slot_size);
    slices.push_back({&parameter,
                      parameter.of_experts() ? parameter.experts[slot] : -1,
                      {first - slot * slot_size, end - slot * slot_size},
                      data.elements({first - elements.begin, end - elements.begin})});
    first = end;
  }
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
  return parameters_.emplace_back(Parameter{std::move(spec), {}, {}});
}

void ParameterStore::allocate(bool with_gradients) {
  for (Parameter& parameter : parameters_) {
    Shape shape = parameter.shape;
    if (parameter.of_experts()) shape.insert(shape.begin(), parameter.slots());
    parameter.value = Tensor(device_, dtype_of(parameter), shape);
    if (with_gradients && parameter.trained) {
      parameter.grad = Tensor::zeros(device_, DType::kF32, shape);
    }
  }
}

std::vector<Slice> ParameterStore::value_slices() const {
  std::vector<Slice> slices;
  for (const Parameter& parameter : parameters_) {
    append_slices(parameter, {0, parameter.size()}, parameter.value, slices);
  }
  return slices;
}

}  // namespace moiety
