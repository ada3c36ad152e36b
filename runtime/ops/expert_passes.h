// What forward and backward do to one block of the experts' rows.
#pragma once

#include "runtime/ops/expert_layer.h"

namespace moiety::ops::blockwise {

// Rows for all blocks if they must outlast one, or else for each worker's block.
class BlockRows {
 public:
  struct View {
    Scratch::View scratch;
    bool lasting;
    Matrix of(Range block, int worker) const {
      return lasting ? scratch.all.from(block.begin) : scratch.of(worker);
    }
  };

  BlockRows(const Tensor& like, const Layer& layer, int64_t width, bool lasting)
      : block_rows_(layer.block_rows), lasting_(lasting) {
    Device& device = like.device();
    const int64_t all_rows = layer.tasks.empty() ? 0 : layer.tasks.back().end;
    rows_ = like.like({lasting ? all_rows : device.compute().workers() * block_rows_,
                       device.tiling().small_tasks ? padded_width(width) : width});
  }

  View view() const { return {{rows_.matrix(), block_rows_}, lasting_}; }

 private:
  Tensor rows_;
  int64_t block_rows_;
  bool lasting_;
};

struct ForwardBlock {
  BlockRows::View inputs, projections, activations;
  Matrix outputs;

  void activate(const Layer& layer, Executor& executor, Range block, int worker) const {
    const Matrix scratch = inputs.of(block, worker);
    const Matrix projected = projections.of(block, worker);
    const Matrix activation = activations.of(block, worker);
    if (layer.fuses_swiglu(layer.up)) {
      const Matrix kept = projections.lasting ? projected : Matrix{};
      layer.project(executor, block, worker, scratch, projected,
                    layer.epilogue(SwiGluEpilogue::Pass::kForward, block, kept, activation));
      return;
    }
    layer.project(executor, block, worker, scratch, projected);
    const Grid grid{block.size(), layer.inner_width(), projected.dtype};
    if (layer.general) {
      executor.launch(grid, layer.on_block(*layer.general, block, projected, activation));
    } else {
      executor.launch(grid, layer.swiglu(block, projected, activation));
    }
  }

  void operator()(const Layer& layer, Executor& executor, Range block, int worker) const {
    activate(layer, executor, block, worker);
    const Matrix activation = activations.of(block, worker);
    const Matrix out = outputs.from(block.begin);
    layer.grouped(executor, block, layer.down.apply(block.size(), activation, out));
    if (layer.down.adapter)
      layer.products_of(layer.down, executor, block, worker).add_output(plain(activation), out);
    if (layer.down_biases == nullptr) return;
    executor.launch(
        {block.size(), layer.width(), out.dtype},
        kernels::AddExpertBias{layer.described(block), out, layer.down_biases, layer.width()});
  }
};

// The gradients of the experts' vectors, each fp32 [slots, its size], or absent.
struct VectorGradients {
  Matrix up_bias, down_bias, beta, logits;
  Scratch::View parts;  // for each row of a block, its share of those of beta and the logits
  Matrix partial;       // see Layer::sum_by_slot
};

// Does either half of backward, or both while the block is in cache.
struct BackwardBlock {
  BlockRows::View wide, projections, activations;
  Matrix dout;     // by source row if there are gates, otherwise in the order of the blocks
  Matrix dinputs;  // for the first half
  float* dgates;
  Matrix dgate_parts;  // see SwiGluEpilogue
  bool reprojects;
  VectorGradients dvectors;
  Matrix dup, ddown;  // for the second

  // Turns `activation` from its gradient back into itself, and `projected` into its gradient.
  void through_activation(const Layer& layer, Executor& executor, Range block, int worker,
                          Matrix projected, Matrix activation) const {
    const Grid grid{block.size(), layer.inner_width(), dout.dtype};
    if (!layer.general) {
      executor.launch(grid, kernels::SwiGluBackward{layer.swiglu(block, projected, activation),
                                                    activation, projected, dgates});
      return;
    }
    const Matrix dbetas = dvectors.beta.present() ? dvectors.parts.of(worker) : Matrix{};
    const Matrix dlogits =
        dvectors.logits.present() ? dvectors.parts.of(worker).from(0, 1) : Matrix{};
    const kernels::Activate forward = layer.on_block(*layer.general, block, projected, activation);
    if (dbetas.present() || dlogits.present())
      executor.launch(grid, kernels::LearnedCurveBackward{forward, activation, dbetas, dlogits});
    executor.launch(grid, kernels::ActivateBackward{forward, activation, projected, dgates});
    layer.sum_by_slot(executor, block, projected, dvectors.up_bias, dvectors.partial);
    layer.sum_by_slot(executor, block, dbetas, dvectors.beta, dvectors.partial);
    layer.sum_by_slot(executor, block, dlogits, dvectors.logits, dvectors.partial);
  }

  // Leaves the activation in `activation`, and the gradient of `projected` in its place.
  void through_down(const Layer& layer, Executor& executor, Range block, int worker,
                    const Operand& dy, Matrix projected, Matrix activation) const {
    Gemm dactivation = layer.down.input_gradient(block.size(), {}, activation);
    dactivation.a = dy;
    if (layer.fuses_swiglu(layer.down)) {
      layer.grouped(executor, block, dactivation,
                    layer.epilogue(SwiGluEpilogue::Pass::kBackward, block, projected, activation,
                                   dgate_parts));
      if (dgates == nullptr) return;
      executor.launch({block.size()}, kernels::SumGateParts{layer.described(block), dgate_parts,
                                                            dgate_parts.stride, dgates});
      return;
    }
    layer.grouped(executor, block, dactivation);
    const auto adapter = [&] { return layer.products_of(layer.down, executor, block, worker); };
    if (layer.down.adapter) adapter().add_input_gradient(dy, activation);
    through_activation(layer, executor, block, worker, projected, activation);
    if (layer.down.adapter) adapter().add_weight_gradients(plain(activation), dy);
  }

  void through_down_bias(const Layer& layer, Executor& executor, Range block) const {
    const Matrix dy = layer.gates == nullptr ? dout.from(block.begin) : dout;
    layer.sum_by_slot(executor, block, dy, dvectors.down_bias, dvectors.partial, true);
    if (layer.down_biases == nullptr || dgates == nullptr) return;
    executor.launch({block.size(), layer.width(), dy.dtype},
                    kernels::AddExpertBiasBackward{
                        {layer.described(block), dy, layer.down_biases, layer.width()}, dgates});
  }

  void operator()(const Layer& layer, Executor& executor, Range block, int worker) const {
    const int64_t rows = block.size();
    const Matrix scratch = wide.of(block, worker);
    const Matrix activation = activations.of(block, worker);
    // Nothing reads the up-projection after the first half, so its gradient takes its place.
    const Matrix projected = projections.of(block, worker);
    if (reprojects) layer.project(executor, block, worker, scratch, projected);
    const Operand dy = layer.gates == nullptr ? plain(dout.from(block.begin))
                                              : layer.gathered(executor, block, dout, scratch);
    if (dinputs.present()) {
      through_down(layer, executor, block, worker, dy, projected, activation);
      through_down_bias(layer, executor, block);
      layer.grouped(executor, block,
                    layer.up.input_gradient(rows, projected, dinputs.from(block.begin)));
    }
    if (ddown.present()) {
      Gemm product = layer.down.add_weight_gradient(rows, {}, activation, ddown);
      product.a = dy;
      product.a.transposed = true;
      layer.grouped(executor, block, product);
    }
    if (dup.present()) {
      Gemm product = layer.up.add_weight_gradient(rows, projected, {}, dup);
      product.b = layer.gathered(executor, block, layer.x, scratch);
      layer.grouped(executor, block, product);
    }
    if (dinputs.present() && layer.up.adapter) {  // last, since x takes the place of dy
      const AdapterProducts adapter = layer.products_of(layer.up, executor, block, worker);
      adapter.add_input_gradient(plain(projected), dinputs.from(block.begin));
      adapter.add_weight_gradients(layer.gathered(executor, block, layer.x, scratch),
                                   plain(projected));
    }
  }
};

}  // namespace moiety::ops::blockwise
