// How the experts' op cuts its rows into blocks, and multiplies one block by its experts.
#pragma once

#include <algorithm>
#include <optional>

#include "runtime/kernels/gather.h"
#include "runtime/kernels/gating.h"
#include "runtime/kernels/sums.h"
#include "runtime/ops/expert_matrix.h"
#include "runtime/ops/experts.h"

namespace moiety::ops::blockwise {

inline constexpr int64_t kTableWords = GroupTable::kBytesPerGroup / size_of(DType::kI32);

inline bool has_grouped_gemm(const ExpertWeights& weights) {
  const Parameter& down = *weights.down;
  const auto aligned = [](const Parameter& weight) {
    if (!grouped_gemm_obstacle(weight).empty()) return false;
    return weight.quantized() || (rows_are_aligned(map_of(weight).weight) &&
                                  rows_are_aligned({weight.working.grad.raw()}));
  };
  const DType dtype = down.quantized() ? down.store->precision() : down.value().dtype();
  return down.value().device().tiling().grouped_gemm &&
         grouped_gemm_obstacle(dtype, down.shape[0], down.shape[1]).empty() &&
         aligned(*weights.up) && aligned(down);
}

// What forward and backward share.
struct Layer {
  std::vector<int32_t> starts;  // empty if only the device knows them
  const int32_t* device_starts;
  int64_t slots;
  bool one_launch;
  bool fused;  // see Tiling::fused_gemm
  bool gemm_gathers;
  bool spreads;
  void* group_table = nullptr;
  std::vector<Range> tasks;  // never split an expert, whose gradient then has one writer
  int64_t block_rows = 0;
  ExpertMatrix up, down;
  Scratch::View low, spare;  // for the adapters
  Matrix x;
  int64_t tokens;
  const int32_t* order;
  const int32_t* position;
  int32_t top_k;
  const float* gates;
  std::optional<kernels::Activate> general;  // unless it is SwiGLU with no bias
  const float* down_biases;

  Layer(const Tensor& input, const Tensor& gate_values, const ExpertRows& rows,
        const ExpertWeights& weights, bool in_backward)
      : starts(rows.starts),
        device_starts(rows.by_slot.starts.data<int32_t>()),
        slots(weights.up->slots()),
        one_launch(has_grouped_gemm(weights)),
        fused(one_launch && input.device().tiling().fused_gemm),
        gemm_gathers(fused || input.device().tiling().small_tasks),
        spreads(!input.device().tiling().small_tasks),
        up(*weights.up, in_backward),
        down(*weights.down, in_backward),
        x(input.matrix()),
        tokens(input.rows()),
        order(rows.by_slot.order.data<int32_t>()),
        position(rows.by_slot.position.data<int32_t>()),
        top_k(rows.by_slot.top_k()),
        gates(gate_values.data<float>()),
        down_biases(fp32_values(weights.down_bias)) {
    if (!weights.activation.is_silu() || weights.up_bias != nullptr || !weights.gated) {
      general = weights.activation.kernel(inner_width(), weights.gated);
      general->biases = fp32_values(weights.up_bias);
    }
    require(input.width() == up.inputs && input.rows() == rows.by_slot.position.rows() &&
                (starts.empty() ? one_launch : std::ssize(starts) == slots + 1),
            "experts: the shapes do not agree");
    const Tiling& tiling = input.device().tiling();
    for (int64_t slot = 0; slot < (tiling.small_tasks ? slots : 1); ++slot) {
      const Range task =
          tiling.small_tasks ? Range{starts[slot], starts[slot + 1]} : Range{0, rows.count()};
      if (task.size() > 0) tasks.push_back(task);
      block_rows = larger(block_rows, smaller(task.size(), tiling.expert_rows));
    }
  }

  int64_t width() const { return up.inputs; }
  int64_t inner_width() const { return down.inputs; }
  int64_t gathered_width() const { return gemm_gathers ? 0 : width(); }
  bool has_table() const { return one_launch && !fused; }

  // Whether SwiGLU rides on the product with this matrix.
  bool fuses_swiglu(const ExpertMatrix& before) const {
    return fused && !general && !before.adapter;
  }

  // Calls run(layer, executor, block, worker) on every block.
  template <class Run>
  void each_block(Device& device, const char* name, Run run) const {
    std::vector<int64_t> costs;
    costs.reserve(tasks.size());
    for (const Range& task : tasks) costs.push_back(task.size());
    const Tensor table = has_table() ? Tensor(device, DType::kI32, {slots, kTableWords}) : Tensor();
    Layer layer = *this;
    layer.group_table = table.raw();
    const int64_t slots_at_once = device.tiling().small_tasks ? 1 : slots;
    const auto up_room = layer.up.make_room(device, x.dtype, slots_at_once);
    const auto down_room = layer.down.make_room(device, x.dtype, slots_at_once);
    const int64_t rank = larger(up.low_width(), down.low_width());
    const auto rows_if = [&](bool needed, int64_t columns, Scratch::View& view) {
      std::optional<Scratch> scratch;
      if (needed) view = scratch.emplace(device, x.dtype, block_rows, columns).view();
      return scratch;
    };
    const auto low_rows = rows_if(rank > 0, rank, layer.low);
    const auto spare_rows =
        rows_if(rank > 0 && has_table(), larger(width(), up.outputs), layer.spare);
    device.run_tasks(
        name, costs,
        [shared = std::move(layer), run](Executor& executor, int64_t task, int worker) {
          const Range rows = shared.tasks[task];
          std::optional<Layer> own;
          if (shared.up.is_quantized() || shared.down.is_quantized())
            own.emplace(shared).expand(executor, rows, worker);
          const Layer& ready = own ? *own : shared;
          const int64_t blocks = divide_up(rows.size(), ready.block_rows);
          for (int64_t block = 0; block < blocks; ++block) {
            run(ready, executor, rows.part(block, blocks), worker);
          }
        });
  }

  void expand(Executor& executor, Range rows, int worker) {
    for (ExpertMatrix* each : {&up, &down})
      each->expand(executor, slots_in(rows), device_starts, worker);
  }

  AdapterProducts products_of(const ExpertMatrix& adapted, Executor& executor, Range block,
                              int worker) const {
    return {*adapted.adapter,
            executor,
            block.size(),
            low.of(worker),
            [this, &executor, block](const Gemm& whole) { grouped(executor, block, whole); },
            described(block),
            has_table() ? spare.of(worker) : Matrix{}};
  }

  // Runs a product that is written for the whole block and slot 0, expert by expert.
  void grouped(Executor& executor, Range block, const Gemm& whole,
               const SwiGluEpilogue& swiglu = {}) const {
    const GroupedGemm on_device{whole, device_starts, {0, slots}, block.begin};
    if (fused) {
      executor.fused_grouped_gemm(on_device, swiglu);
    } else if (one_launch) {
      executor.grouped_gemm_on_device(on_device, group_table);
    } else {
      executor.grouped_gemm({whole, starts.data(), slots_in(block), block.begin});
    }
  }

  // At least those that the block has rows of.
  Range slots_in(Range block) const {
    if (starts.empty()) return {0, slots};
    return {std::ranges::upper_bound(starts, block.begin) - starts.begin() - 1,
            std::ranges::lower_bound(starts, block.end) - starts.begin()};
  }

  kernels::ExpertBlock described(Range block, bool with_gates = true) const {
    return {device_starts, slots, block.begin, order, top_k, with_gates ? gates : nullptr};
  }

  // The block's rows of a matrix with one for each token. Some GEMMs read them in place.
  Operand gathered(Executor& executor, Range block, Matrix from, Matrix scratch) const {
    if (gemm_gathers) return {from, false, 0, order + block.begin, top_k};
    if (spreads) {
      executor.launch({tokens, width(), from.dtype},
                      kernels::SpreadRows{from, scratch, position, top_k, block, width()});
    } else {
      executor.launch({block.size(), width(), from.dtype},
                      kernels::GatherRows{from, scratch, order + block.begin, top_k, width()});
    }
    return plain(scratch);
  }

  void project(Executor& executor, Range block, int worker, Matrix scratch, Matrix projected,
               const SwiGluEpilogue& swiglu = {}) const {
    Gemm product = up.apply(block.size(), {}, projected);
    product.a = gathered(executor, block, x, scratch);
    grouped(executor, block, product, swiglu);
    if (up.adapter) products_of(up, executor, block, worker).add_output(product.a, projected);
  }

  kernels::SwiGlu swiglu(Range block, Matrix projected, Matrix out) const {
    return {projected, out, inner_width(), described(block)};
  }
  SwiGluEpilogue epilogue(SwiGluEpilogue::Pass pass, Range block, Matrix projected, Matrix out,
                          Matrix dgate_parts = {}) const {
    return {pass, projected, out, order + block.begin, gates, dgate_parts};
  }

  kernels::Activate on_block(kernels::Activate kernel, Range block, Matrix projected,
                             Matrix out) const {
    kernel.in = projected;
    kernel.out = out;
    kernel.block = described(block);
    return kernel;
  }

  // Adds each slot's rows of the block to its row of `sums`, if that is there. A GPU needs more
  // teams than there are slots, so it sums parts of each in `partial` first.
  void sum_by_slot(Executor& executor, Range block, Matrix rows, Matrix sums, Matrix partial,
                   bool with_gates = false) const {
    if (!sums.present()) return;
    constexpr int64_t kStrip = kernels::SumBySlot::kStrip;
    const int64_t columns = sums.stride;
    const int64_t strips = divide_up(columns, kStrip);
    const int64_t parts = partial.present() ? parts_of_slot(slots) : 1;
    const Range met = partial.present() ? Range{0, slots} : slots_in(block);
    const Matrix first{partial.present() ? partial.data : sums.data, columns};
    if (partial.present())
      executor.fill_bytes(first.data, 0, slots * parts * columns * size_of(DType::kF32));
    executor.launch({met.size() * parts * strips, smaller(columns, kStrip), rows.dtype},
                    kernels::SumBySlot{described(block, with_gates), rows, first.fp32_row(0),
                                       block.size(), columns, met.begin, parts});
    if (!partial.present()) return;
    executor.launch({slots * strips, smaller(columns, kStrip)},
                    kernels::SumSegments{first, sums, nullptr, parts, 1, columns, kStrip, true});
  }
};

}  // namespace moiety::ops::blockwise
