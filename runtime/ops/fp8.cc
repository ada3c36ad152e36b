#include "runtime/ops/fp8.h"

#include <algorithm>

#include "runtime/kernels/fp8.h"

namespace moiety::ops {
namespace {

// An empty slot holds no values, so each run of the others has a launch.
void round_weights(const Parameter& weight, Fp8Rows plain, Fp8Rows transposed) {
  using kernels::WeightsToFp8;
  const Tensor& value = weight.value();
  const auto down = static_cast<int32_t>(weight.shape[0] / kFp8Block);
  const auto across = static_cast<int32_t>(weight.shape[1] / kFp8Block);
  for (int64_t first = 0, end = 0; first < weight.slots(); first = end + 1) {
    end = first;
    while (end < weight.slots() && (!weight.of_experts() || weight.placement.slots[end] >= 0))
      ++end;
    const int64_t start = first * element_count(weight.shape);
    const auto own = [&](Fp8Rows all) { return all.present() ? all.after(start, true) : all; };
    value.device().compute().launch(
        {(end - first) * down * across, 8 * WeightsToFp8::kLanes, value.dtype()},
        WeightsToFp8{value.matrix().from(0, start), down, across, own(plain), own(transposed)});
  }
}

}  // namespace

bool is_block_matrix(const Parameter& weight) {
  return weight.hidden && weight.kind != "adapters" && !weight.always_fp32 && weight.shape[0] > 1;
}

bool suits_fp8(const Parameter& weight) {
  const auto is_whole = [](int64_t size) { return size % kFp8Block == 0; };
  return is_block_matrix(weight) && !weight.quantized() &&
         std::ranges::all_of(weight.shape, is_whole) &&
         std::ranges::all_of(weight.parts, is_whole, &Part::rows);
}

int64_t fp8_bytes(int64_t values, bool of_weights) {
  return values + fp8_scales_for(values, of_weights) * size_of(DType::kF32);
}

Fp8Rows Fp8Room::empty(int64_t values, bool of_weights) {
  const int64_t words = fp8_bytes(values, of_weights) / size_of(DType::kF32);
  auto* all = held_.emplace_back(device_, DType::kF32, Shape{words}).data<float>();
  return {reinterpret_cast<uint8_t*>(all), all + values / size_of(DType::kF32)};
}

Fp8Rows Fp8Room::weights(const Parameter& weight, bool transposed) {
  Fp8Copy& copy = *weight.fp8;
  if (copy.plain.present()) {
    if (!std::exchange(copy.is_current, true)) round_weights(weight, copy.plain, copy.transposed);
    return transposed ? copy.transposed : copy.plain;
  }
  const Fp8Rows own = empty(weight.size(), true);
  round_weights(weight, transposed ? Fp8Rows{} : own, transposed ? own : Fp8Rows{});
  return own;
}

Fp8Operands Fp8Room::operands(const Tensor& from, const Parameter& weight, bool transposed,
                              const kernels::ExpertBlock& block) {
  if (weight.fp8 == nullptr || from.rows() == 0) return {};
  const Fp8Rows rounded = empty(from.size());
  round_rows(device_.compute(), block, from.rows(), from.matrix(), rounded);
  return {rounded, weights(weight, transposed)};
}

void round_rows(Executor& executor, const kernels::ExpertBlock& block, int64_t rows, Matrix from,
                Fp8Rows to) {
  using kernels::RowsToFp8;
  const auto runs_in_row = static_cast<int32_t>(from.stride / kFp8Block);
  executor.launch({rows * runs_in_row, 8 * RowsToFp8::kLanes, from.dtype},
                  RowsToFp8{{from.data, kFp8Block, from.dtype}, to, block, runs_in_row});
}

Fp8Weights::Fp8Weights(ParameterStore& store) : room_(store.device()) {
  for (Parameter& weight : store.all()) {
    if (!weight.held || !suits_fp8(weight)) continue;
    Fp8Copy& copy = copies_.emplace_back(&weight, Fp8Copy{}).second;
    if (!weight.sharded && weight.kept.empty())
      copy = {room_.empty(weight.size(), true), room_.empty(weight.size(), true)};
  }
}

Fp8Weights::InUse::InUse(Fp8Weights& weights) : weights_(weights) {
  for (auto& [weight, copy] : weights.copies_) {
    copy.is_current = false;
    weight->fp8 = &copy;
  }
}

Fp8Weights::InUse::~InUse() {
  for (auto& [weight, copy] : weights_.copies_) weight->fp8 = nullptr;
}

}  // namespace moiety::ops
