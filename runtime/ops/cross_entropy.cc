#include "runtime/ops/cross_entropy.h"

#include "runtime/kernels/cross_entropy.h"
#include "runtime/math/arithmetic.h"
#include "runtime/ops/linear.h"

namespace moiety::ops {
namespace {

// With fewer rows, reading the head's weights would take longer than multiplying by them.
constexpr int64_t kFewestRows = 512;

// Returns the rows' weighted losses, fp32. `dx` is undefined if no gradient is wanted.
Tensor score_rows(Range rows, const Tensor& x, const Parameter& head, const Tensor& targets,
                  const Tensor& weights, const LossTerm& term, const Tensor& dx) {
  Tensor losses(x.device(), DType::kF32, {rows.size()});
  const LinearMap map = map_of(head);  // which a rank with no rows must acquire too
  if (rows.size() == 0) return losses;
  Device& device = x.device();
  Stream& stream = device.compute();
  const int64_t chunk = smaller(rows.size(), logit_rows_at_once(device.tiling(), map.outputs));
  const Tensor logits = x.like({chunk, padded_width(map.outputs)});

  for (int64_t first = rows.begin; first < rows.end; first += chunk) {
    const int64_t count = smaller(chunk, rows.end - first);
    const Matrix inputs = x.matrix().from(first);
    stream.gemm(map.apply(count, inputs, logits.matrix()));
    stream.launch({count, map.outputs, logits.dtype()},
                  kernels::CrossEntropy{logits.matrix(), targets.data<int32_t>() + first,
                                        weights.defined() ? weights.data<float>() + first : nullptr,
                                        losses.data<float>() + (first - rows.begin), map.outputs,
                                        term.gradient_scale(), term.smoothing, dx.defined()});
    if (!dx.defined()) continue;
    stream.gemm(map.input_gradient(count, logits.matrix(), dx.matrix().from(first)));
    if (!head.requires_grad()) continue;
    stream.gemm(map.add_weight_gradient(count, logits.matrix(), inputs, head.grad().matrix()));
  }
  return losses;
}

}  // namespace

int64_t logit_rows_at_once(const Tiling& tiling, int64_t vocabulary) {
  const int64_t rows = tiling.logits / vocabulary;
  // A GPU's GEMMs run in waves of about 128 tiles, which multiples of 2,048 rows fill.
  const int64_t unit = tiling.tensor_cores && rows >= 2048 ? 2048 : 128;
  return larger(kFewestRows, rows / unit * unit);
}

void head_cross_entropy(Tape& tape, const Var& x, const Parameter& head, const Tensor& targets,
                        const LossTerm& term, int64_t postponed, const Tensor& weights) {
  const int64_t rows = x.value.rows();
  require(x.value.width() == head.shape.at(1) && targets.size() == rows &&
              (!weights.defined() || weights.size() == rows),
          "cross_entropy: the shapes do not agree");
  const bool with_gradient = tape.records({x, head});
  const Range later{with_gradient ? rows - postponed : rows, rows};
  const Tensor dx = with_gradient ? x.value.like() : Tensor();
  term.add(tape, score_rows({0, later.begin}, x.value, head, targets, weights, term, dx));
  tape.record({x, head}, {},
              [&tape, later, input = postponed > 0 ? x.value : Tensor(), &head, targets, weights,
               term, dx, grad = x.grad] {
                if (later.size() > 0)
                  term.add(tape, score_rows(later, input, head, targets, weights, term, dx));
                grad->add(dx);
              });
}

Var log_probabilities(Tape& tape, const Var& x, const Parameter& head, const Tensor& targets) {
  const Range rows{0, x.value.rows()};
  // A log-probability is the loss at a weight of -1.
  const Tensor negated = Tensor::from_host(x.value.device(), std::vector<float>(rows.size(), -1));
  Var out(score_rows(rows, x.value, head, targets, negated, {}, {}));
  tape.record({x, head}, {out}, [rows, x, &head, targets, dout = out.grad] {
    const Tensor dx = x.value.like();
    score_rows(rows, x.value, head, targets, dout->take(), {.total = {}, .weight = -1}, dx);
    x.grad->add(dx);
  });
  return out;
}

}  // namespace moiety::ops
