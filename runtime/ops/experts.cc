// Rows go through gather, both GEMMs and the activation in blocks. On the CPU a block is part of
// one expert and stays in a core's cache; on a GPU it spans all experts.
//
// Where the back end has a grouped GEMM, the host need not know the experts' sizes. It then makes
// room for every choice, and the rows past the last expert's, which were dropped, stay undefined.
//
// Only the input and the up-projection are kept. The gate multiplies the activation A, so with
// G = dOut · down its gradient is <G, A>, and no GEMM is repeated.
#include "runtime/ops/experts.h"

#include <algorithm>

#include "runtime/kernels/gather.h"
#include "runtime/kernels/gating.h"
#include "runtime/ops/linear.h"

namespace moiety::ops {
namespace {

constexpr int64_t kTableWords = GroupTable::kBytesPerGroup / size_of(DType::kI32);

bool has_grouped_gemm(const ExpertWeights& weights) {
  const auto fits = [](const Parameter& weight) {
    return weight.value.dtype() == DType::kBF16 && rows_are_aligned(map_of(weight).weight) &&
           rows_are_aligned({weight.grad.raw()});
  };
  return weights.up->value.device().tiling().grouped_gemm && fits(*weights.up) &&
         fits(*weights.down);
}

// What forward and backward share.
struct Layer {
  std::vector<int32_t> starts;  // empty if only the device knows them
  const int32_t* device_starts;
  int64_t slots;
  bool one_launch;
  void* group_table = nullptr;
  std::vector<Range> tasks;  // never split an expert, whose gradient then has one writer
  int64_t block_rows = 0;
  LinearMap up, down;
  Matrix x, projected;
  const int32_t* order;
  int32_t fan;
  const float* gates;

  Layer(const Tensor& input, const Tensor& gate_values, const ExpertRows& rows,
        const ExpertWeights& weights, const Tensor& up_projection)
      : starts(rows.starts),
        device_starts(rows.by_slot.starts.data<int32_t>()),
        slots(weights.up->slots()),
        one_launch(has_grouped_gemm(weights)),
        up(map_of(*weights.up)),
        down(map_of(*weights.down)),
        x(input.matrix()),
        projected(up_projection.matrix()),
        order(rows.by_slot.order.data<int32_t>()),
        fan(rows.by_slot.fan()),
        gates(gate_values.data<float>()) {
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

  // Calls run(layer, executor, block, worker) on every block.
  template <class Run>
  void each_block(Device& device, const char* name, Run run) const {
    std::vector<int64_t> costs;
    costs.reserve(tasks.size());
    for (const Range& task : tasks) costs.push_back(task.size());
    const Tensor table = one_launch ? Tensor(device, DType::kI32, {slots, kTableWords}) : Tensor();
    Layer layer = *this;
    layer.group_table = table.raw();
    device.run_tasks(name, costs,
                     [layer = std::move(layer), run](Executor& executor, int64_t task, int worker) {
                       const Range rows = layer.tasks[task];
                       const int64_t blocks = divide_up(rows.size(), layer.block_rows);
                       for (int64_t block = 0; block < blocks; ++block) {
                         run(layer, executor, rows.part(block, blocks), worker);
                       }
                     });
  }

  // Runs a product that is written for the whole block and slot 0, expert by expert.
  void grouped(Executor& executor, Range block, const Gemm& whole) const {
    if (one_launch) {
      executor.grouped_gemm_on_device({whole, device_starts, {0, slots}, block.begin}, group_table);
      return;
    }
    const Range met{std::ranges::upper_bound(starts, block.begin) - starts.begin() - 1,
                    std::ranges::lower_bound(starts, block.end) - starts.begin()};
    executor.grouped_gemm({whole, starts.data(), met, block.begin});
  }

  void gather(Executor& executor, Range block, Matrix from, Matrix to) const {
    executor.launch({block.size(), width(), from.dtype},
                    kernels::GatherRows{from, to, order + block.begin, fan, width()});
  }

  kernels::SwiGlu activation(Range block, Matrix out) const {
    return {projected.from(block.begin), out,        gates, order + block.begin, inner_width(),
            device_starts + slots,       block.begin};
  }
};

struct ForwardBlock {
  Scratch::View inputs, activations;
  Matrix outputs;

  void operator()(const Layer& layer, Executor& executor, Range block, int worker) const {
    const int64_t rows = block.size();
    const Matrix x = inputs.of(worker);
    const Matrix activation = activations.of(worker);
    layer.gather(executor, block, layer.x, x);
    layer.grouped(executor, block, layer.up.apply(rows, x, layer.projected.from(block.begin)));
    executor.launch({rows, layer.inner_width(), x.dtype}, layer.activation(block, activation));
    layer.grouped(executor, block, layer.down.apply(rows, activation, outputs.from(block.begin)));
  }
};

struct BackwardBlock {
  Scratch::View wide, activations;
  Matrix dout;  // by source row if there are gates, otherwise in the order of the blocks
  Matrix dinputs, dup, ddown;
  float* dgates;

  void operator()(const Layer& layer, Executor& executor, Range block, int worker) const {
    const int64_t rows = block.size();
    const Matrix activation = activations.of(worker);
    // Nothing reads the up-projection after this, so its gradient takes its place.
    const Matrix dprojected = layer.projected.from(block.begin);
    const Matrix dy = layer.gates == nullptr ? dout.from(block.begin) : wide.of(worker);
    if (layer.gates != nullptr) layer.gather(executor, block, dout, dy);
    layer.grouped(executor, block, layer.down.input_gradient(rows, dy, activation));
    executor.launch({rows, layer.inner_width(), dy.dtype},
                    kernels::SwiGluBackward{layer.activation(block, activation), activation,
                                            dprojected, dgates});
    layer.grouped(executor, block, layer.down.add_weight_gradient(rows, dy, activation, ddown));
    const Matrix x = wide.of(worker);
    layer.gather(executor, block, layer.x, x);
    layer.grouped(executor, block, layer.up.add_weight_gradient(rows, dprojected, x, dup));
    layer.grouped(executor, block,
                  layer.up.input_gradient(rows, dprojected, dinputs.from(block.begin)));
  }
};

Var run_experts(Tape& tape, const Var& x, const Var& gates, const ExpertRows& rows,
                const ExpertWeights& weights) {
  Device& device = x.value.device();
  const DType dtype = x.value.dtype();
  const int64_t count = rows.count();
  const Tensor projected = x.value.like({count, weights.up->shape[0]});
  const Layer layer(x.value, gates.value, rows, weights, projected);
  const Tensor outputs = x.value.like({count, layer.width()});
  {
    const Scratch inputs(device, dtype, layer.block_rows, layer.width());
    const Scratch activations(device, dtype, layer.block_rows, layer.inner_width());
    layer.each_block(device, "experts",
                     ForwardBlock{inputs.view(), activations.view(), outputs.matrix()});
  }
  Var out(gates.defined() ? sum_to_sources(outputs, rows.by_slot) : outputs);

  tape.use(*weights.up);
  tape.use(*weights.down);
  tape.record([&device, dtype, layer, x, gates, projected, weights, by_slot = rows.by_slot,
               dout = out.grad] {
    const Tensor dy = dout->take();
    const Tensor dinputs = dy.like({projected.rows(), layer.width()});
    // Zero is the gradient of a gate whose choice was dropped or belongs to another rank.
    const Tensor dgates =
        gates.defined() ? Tensor::zeros(device, DType::kF32, gates.value.shape()) : Tensor();
    const Scratch wide(device, dtype, layer.block_rows, layer.width());
    const Scratch activations(device, dtype, layer.block_rows, layer.inner_width());
    layer.each_block(
        device, "experts backward",
        BackwardBlock{wide.view(), activations.view(), dy.matrix(), dinputs.matrix(),
                      Matrix{weights.up->grad.raw(), layer.width()},
                      Matrix{weights.down->grad.raw(), layer.inner_width()}, dgates.data<float>()});
    x.grad->add(sum_to_sources(dinputs, by_slot));
    if (gates.defined()) gates.grad->add(dgates);
  });
  return out;
}

}  // namespace

ExpertRows rows_for_experts(const Grouping& by_slot, const ExpertWeights& weights) {
  if (has_grouped_gemm(weights)) return {by_slot, {}};
  return {by_slot, by_slot.starts.to_host<int32_t>()};
}

Var mix_experts(Tape& tape, const Var& x, const Var& gates, const ExpertRows& rows,
                const ExpertWeights& weights) {
  require(gates.value.shape() == rows.by_slot.position.shape(), "experts: a gate for each choice");
  return run_experts(tape, x, gates, rows, weights);
}

Var expert_outputs(Tape& tape, const Var& x, const ExpertRows& rows, const ExpertWeights& weights) {
  return run_experts(tape, x, {}, rows, weights);
}

}  // namespace moiety::ops
