// Rows go through gather, both GEMMs and the activation in blocks. On the CPU a block is part of
// one expert and stays in a core's cache; on a GPU it spans all experts.
//
// Where the back end has a grouped GEMM, the host need not know the experts' sizes. It then makes
// room for every choice, and the rows past the last expert's, which were dropped, stay undefined.
//
// As in SonicMoE, only the input and the up-projection are kept. The gate multiplies the activation
// A, so with G = dOut · down its gradient is <G, A>, and no GEMM is repeated.
#include "runtime/ops/experts.h"

#include "runtime/ops/expert_passes.h"

namespace moiety::ops {
namespace {

using blockwise::BackwardBlock;
using blockwise::BlockRows;
using blockwise::ForwardBlock;
using blockwise::Layer;

// What backward needs.
struct SavedExperts {
  Var x, gates;
  ExpertWeights weights;
  ExpertRows rows;
  std::optional<BlockRows> kept_projections;

  void backward(Tape& tape, const Tensor& dy) const {
    const Layer layer(x.value, gates.value, rows, weights, false);
    Device& device = dy.device();
    const bool later =
        tape.defers() && (weights.up->requires_grad() || weights.down->requires_grad());
    const BlockRows projections =
        weights.recomputed ? BlockRows(dy, layer, layer.up.outputs, later) : *kept_projections;
    const BlockRows activations(dy, layer, layer.inner_width(), later);
    // Values only: a Var would keep its gradient alive while the weight gradients wait.
    const auto run = [inputs = x.value, scales = gates.value, sorted = rows, own = weights,
                      projections, activations, dy](const char* name, const Tensor& dinputs,
                                                    const Tensor& dgates, bool for_weights) {
      const Layer all(inputs, scales, sorted, own, dinputs.defined());
      const BlockRows wide(dy, all, all.gathered_width(), false);
      const auto gradient_of = [](const Parameter* weight, bool now) {
        if (!now || !requires_grad(weight)) return Matrix{};
        return Matrix{weight->grad().raw(), weight->shape.back()};
      };
      const bool first_half = dinputs.defined();
      const bool learns_curve = own.activation.beta != nullptr || own.activation.logits != nullptr;
      const Scratch parts(dy.device(), DType::kF32, first_half && learns_curve ? all.block_rows : 0,
                          1 + kernels::kActivations);
      const bool sums_parts =
          first_half && all.spreads &&
          (learns_curve || requires_grad(own.up_bias) || requires_grad(own.down_bias));
      const Tensor partial =
          sums_parts ? Tensor(dy.device(), DType::kF32,
                              {all.slots * parts_of_slot(all.slots),
                               larger(all.width(), all.up.outputs + kernels::kActivations)})
                     : Tensor();
      const Tensor dgate_parts =
          dgates.defined() && all.fuses_swiglu(all.down)
              ? dgates.like(
                    {all.block_rows, divide_up(all.inner_width(), SwiGluEpilogue::kColumnsInPart)})
              : Tensor();
      all.each_block(dy.device(), name,
                     BackwardBlock{.wide = wide.view(),
                                   .projections = projections.view(),
                                   .activations = activations.view(),
                                   .dout = dy.matrix(),
                                   .dinputs = dinputs.matrix(),
                                   .dgates = dgates.data<float>(),
                                   .dgate_parts = dgate_parts.matrix(),
                                   .reprojects = own.recomputed && first_half,
                                   .dvectors = {gradient_of(own.up_bias, first_half),
                                                gradient_of(own.down_bias, first_half),
                                                gradient_of(own.activation.beta, first_half),
                                                gradient_of(own.activation.logits, first_half),
                                                parts.view(), partial.matrix()},
                                   .dup = gradient_of(own.up, for_weights),
                                   .ddown = gradient_of(own.down, for_weights)});
    };

    const Tensor dinputs = dy.like({rows.count(), layer.width()});
    // Zero is the gradient of a gate whose choice was dropped or belongs to another rank.
    const Tensor dgates =
        gates.defined() ? Tensor::zeros(device, DType::kF32, gates.value.shape()) : Tensor();
    run("experts backward", dinputs, dgates, !later);
    if (x.requires_grad()) x.grad->add(unpermute(dinputs, rows.by_slot));
    if (gates.defined()) gates.grad->add(dgates);
    if (!later) return;
    tape.add_weight_gradient({weights.up, weights.down},
                             [run] { run("experts' weight gradients", {}, {}, true); });
  }
};

Var run_experts(Tape& tape, const Var& x, const Var& gates, const ExpertRows& rows,
                const ExpertWeights& weights) {
  const Layer layer(x.value, gates.value, rows, weights, false);
  Tape::Nodes operands{x, gates};
  for (const Parameter* weight : {weights.up, weights.down}) add_nodes_of(*weight, operands);
  operands.insert(operands.end(), {weights.up_bias, weights.down_bias, weights.activation.beta,
                                   weights.activation.logits});
  const bool keeps = tape.records(operands) && !weights.recomputed;
  const BlockRows projections(x.value, layer, layer.up.outputs, keeps);
  const Tensor outputs = x.value.like({rows.count(), layer.width()});
  {
    const BlockRows inputs(x.value, layer, layer.gathered_width(), false);
    const BlockRows activations(x.value, layer, layer.inner_width(), false);
    layer.each_block(
        x.value.device(), "experts",
        ForwardBlock{inputs.view(), projections.view(), activations.view(), outputs.matrix()});
  }
  Var out(gates.defined() ? unpermute(outputs, rows.by_slot) : outputs);
  const SavedExperts saved{x, gates, weights, rows,
                           keeps ? std::optional(projections) : std::nullopt};
  tape.record(operands, {out},
              [&tape, saved, dout = out.grad] { saved.backward(tape, dout->take()); });
  return out;
}

}  // namespace

std::string grouped_gemm_obstacle(DType precision, int64_t width, int64_t inner_width) {
  if (precision != DType::kBF16) return "the grouped GEMM needs bf16";
  if (width % 8 == 0 && inner_width % 8 == 0) return "";
  return concat("the grouped GEMM needs widths that are multiples of 8, not ", width, " and ",
                inner_width);
}

std::string grouped_gemm_obstacle(const Parameter& weight) {
  for (const Adapter& adapter : weight.adapters) {
    if (const int64_t rank = adapter.a->shape[0]; rank % 8 != 0)
      return concat("the grouped GEMM needs LoRA ranks that are multiples of 8, not ", rank);
  }
  return "";
}

ExpertRows rows_for_experts(const Grouping& by_slot, const ExpertWeights& weights) {
  if (blockwise::has_grouped_gemm(weights)) return {by_slot, {}};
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
