#include "runtime/ops/attention/sparse.h"

#include "runtime/kernels/gather.h"
#include "runtime/kernels/selected_softmax.h"
#include "runtime/kernels/update.h"
#include "runtime/math/arithmetic.h"

namespace moiety::ops {
namespace {

// One pass, a tile of queries at a time. In latent space, a query has a row for each head. Backward
// has as many again for the result's gradient, and so gets two products from each GEMM.
class SparsePass {
 public:
  SparsePass(const LatentInputs& inputs, const Selection& selection, float scale, bool backward)
      : inputs_(inputs), selection_(selection), scale_(scale), backward_(backward) {}

  Tensor forward(const SparseFindings& findings) {
    Tensor out = queries_.like({queries_.rows(), heads_.output_width()});
    const Tensor tops(queries_.device(), DType::kF32,
                      {heads_.queries, findings.largest.defined() ? tile_ : 0});
    each_tile([&](Range tile) {
      absorb_queries(tile);
      selected_.each_block(tile, [&](Range block) {
        const int64_t place = block.begin - tile.begin;
        find_weights(block, place, tops.size() > 0 ? tops.matrix().from(0, place) : Matrix{});
        selected_.mix(mixed_.matrix().from(place * rows_), rank_);
        if (!findings.weights.defined()) return;
        stream_.launch({block.size(), selection_.width(), queries_.dtype()},
                       kernels::SumHeads{selected_.weights.matrix(),
                                         findings.weights.matrix().from(block.begin),
                                         heads_.queries, selection_.width()});
      });
      from_latent(tile, mixed_, kValues, out);
      if (tops.size() == 0) return;
      stream_.launch({heads_.queries, tile.size()},
                     kernels::LargestScores{tops.matrix(),
                                            1,
                                            tile.size(),
                                            tile.size() - 1,
                                            tile.size(),
                                            1,
                                            {findings.largest.raw(), 1}});
    });
    return out;
  }

  void backward(const Tensor& dout) {
    const auto zeros_for = [](const Var& var) {
      return var.requires_grad() ? Tensor::zeros(var.value.device(), DType::kF32, var.value.shape())
                                 : Tensor();
    };
    const Tensor dqueries = queries_.like();
    const Tensor dlatents = zeros_for(inputs_.latents);
    const Tensor dup = zeros_for(inputs_.up);
    absorbed_.clear();  // the values have no rotated columns
    each_tile([&](Range tile) {
      absorb_queries(tile);
      to_latent(tile, dout, kValues);
      selected_.each_block(tile, [&](Range block) {
        const int64_t place = block.begin - tile.begin;
        find_weights(block, place, {});
        selected_.mix(mixed_.matrix().from(place * rows_), width_);
        if (dlatents.defined())
          selected_.add_to_keys(absorbed_.matrix().from(place * rows_), dlatents);
      });
      from_latent(tile, mixed_, kKeys, dqueries);
      move_rotated(tile, {by_query(mixed_), dqueries.matrix().from(tile.begin), rotated_in_latent(),
                          rotated_in_heads(), false});
      if (!dup.defined()) return;
      add_up_gradient(tile, queries_, kKeys, dup);
      add_up_gradient(tile, dout, kValues, dup);
    });
    inputs_.queries.grad->add(dqueries);
    if (dlatents.defined()) inputs_.latents.grad->add(converted(dlatents, queries_.dtype()));
    if (dup.defined()) inputs_.up.grad->add(converted(dup, queries_.dtype()));
  }

 private:
  // The part of the up-projection that a product takes.
  enum Side : uint8_t { kKeys, kValues };

  void each_tile(const auto& body) const {
    for (int64_t first = 0; first < queries_.rows(); first += tile_)
      body(Range{first, smaller(first + tile_, queries_.rows())});
  }

  int64_t columns(Side side) const { return side == kKeys ? unrotated_ : heads_.value_size; }
  Operand heads_of_up(const Tensor& up, Side side, bool transposed = false) const {
    return {up.matrix().from(0, side == kKeys ? 0 : unrotated_), transposed,
            unrotated_ + heads_.value_size};
  }
  Operand heads_of_rows(const Tensor& rows, Range tile) const {
    return plain(rows.matrix().from(tile.begin), rows.width() / heads_.queries);
  }
  Matrix by_query(const Tensor& latent) const {
    return {latent.raw(), rows_ * width_, latent.dtype()};
  }
  Operand heads_of_latent(const Tensor& latent, Side side, bool transposed = false) const {
    return {by_query(latent).from(0, backward_ && side == kValues ? heads_.queries * width_ : 0),
            transposed, width_};
  }
  HeadColumns rotated_in_heads() const {
    return {unrotated_, heads_.queries, width_ - rank_, heads_.size};
  }
  HeadColumns rotated_in_latent() const { return {rank_, heads_.queries, width_ - rank_, width_}; }

  void for_each_head(Gemm product) const {
    product.batch = heads_.queries;
    product.serves = "absorbed kv_up";
    stream_.gemm(product);
  }
  void to_latent(Range tile, const Tensor& rows, Side side) const {
    for_each_head({tile.size(), rank_, columns(side), heads_of_rows(rows, tile),
                   heads_of_up(inputs_.up.value, side, true), heads_of_latent(absorbed_, side)});
  }
  void from_latent(Range tile, const Tensor& latent, Side side, const Tensor& rows) const {
    for_each_head({tile.size(), columns(side), rank_, heads_of_latent(latent, side),
                   heads_of_up(inputs_.up.value, side), heads_of_rows(rows, tile)});
  }
  void add_up_gradient(Range tile, const Tensor& rows, Side side, const Tensor& dup) const {
    for_each_head({rank_, columns(side), tile.size(), heads_of_latent(mixed_, side, true),
                   heads_of_rows(rows, tile), heads_of_up(dup, side), true});
  }
  void move_rotated(Range tile, const kernels::MoveHeads& move) const {
    stream_.launch({tile.size() * heads_.queries, width_ - rank_, queries_.dtype()}, move);
  }

  void absorb_queries(Range tile) const {
    to_latent(tile, queries_, kKeys);
    move_rotated(tile, {queries_.matrix().from(tile.begin), by_query(absorbed_), rotated_in_heads(),
                        rotated_in_latent(), false});
  }

  // The block begins at this `place` of its tile.
  void find_weights(Range block, int64_t place, Matrix tops) const {
    selected_.multiply(absorbed_.matrix().from(place * rows_));
    stream_.launch(
        {block.size() * heads_.queries, selection_.width(), queries_.dtype()},
        kernels::SelectedSoftmax{selected_.products.matrix(), selected_.weights.matrix(),
                                 selection_.counts.slice(block).data<int32_t>(), heads_.queries,
                                 selection_.width(), scale_, backward_, tops});
  }

  const LatentInputs& inputs_;
  const Selection& selection_;
  float scale_;
  bool backward_;
  const Heads& heads_ = inputs_.heads;
  const Tensor& queries_ = inputs_.queries.value;
  Stream& stream_ = queries_.device().compute();
  int64_t rank_ = inputs_.up.value.rows();
  int64_t width_ = inputs_.latents.value.width();
  int64_t unrotated_ = heads_.size - (width_ - rank_);
  int64_t rows_ = (backward_ ? 2 : 1) * heads_.queries;  // of a query
  int64_t tile_ = smaller(queries_.rows(), queries_.device().tiling().attention_queries);
  Tensor absorbed_ = queries_.like({tile_ * rows_, width_});
  Tensor mixed_ = absorbed_.like();
  SelectedKeys selected_{selection_, inputs_.latents.value, width_, rows_};
};

}  // namespace

Var sparse_attention(Tape& tape, const LatentInputs& inputs, const Selection& selection,
                     float scale, const SparseFindings& findings) {
  Var out(SparsePass(inputs, selection, scale, false).forward(findings));
  tape.record({inputs.queries, inputs.latents, inputs.up}, {out}, [=, dout = out.grad] {
    SparsePass(inputs, selection, scale, true).backward(dout->take());
  });
  return out;
}

int64_t sparse_attention_bytes(const Heads& heads, int64_t latent_width, int64_t top_k,
                               DType precision, const Tiling& tiling) {
  const auto selected = [&](int64_t sides) {
    return SelectedKeys::bytes(top_k, latent_width, sides * heads.queries, precision, tiling);
  };
  return tiling.attention_queries * heads.queries *
             (4 * latent_width * size_of(precision) + size_of(DType::kF32)) +
         larger(selected(1), selected(2));
}

}  // namespace moiety::ops
