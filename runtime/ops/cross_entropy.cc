#include "runtime/ops/cross_entropy.h"

#include "runtime/kernels/cross_entropy.h"
#include "runtime/math/arithmetic.h"
#include "runtime/ops/linear.h"

namespace moiety::ops {
namespace {

// With fewer rows, reading the head's weights would take longer than multiplying by them.
constexpr int64_t kFewestRows = 512;

// `dx` is undefined if no gradient is wanted.
void score_rows(Range rows, const Tensor& x, const Parameter& head, const Tensor& targets,
                const Tensor& weights, const LossTerm& term, const Tensor& dx) {
  if (rows.size() == 0) return;
  const LinearMap map = map_of(head);
  Device& device = x.device();
  Stream& stream = device.compute();
  const int64_t chunk =
      smaller(rows.size(), larger(kFewestRows, device.tiling().logits / map.outputs / 128 * 128));
  const Tensor logits = x.like({chunk, padded_width(map.outputs)});
  const Tensor losses(device, DType::kF32, {rows.size()});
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
    stream.gemm(map.add_weight_gradient(count, logits.matrix(), inputs, head.grad.matrix()));
  }
  add_sum_to_total(term.total, losses, term.scale);
}

}  // namespace

void head_cross_entropy(Tape& tape, const Var& x, const Parameter& head, const Tensor& targets,
                        const LossTerm& term, int64_t postponed, const Tensor& weights) {
  const int64_t rows = x.value.rows();
  require(x.value.width() == head.shape.at(1) && targets.size() == rows &&
              (!weights.defined() || weights.size() == rows),
          "cross_entropy: the shapes do not agree");
  const Range later{tape.recording() ? rows - postponed : rows, rows};
  const Tensor dx = tape.recording() ? x.value.like() : Tensor();
  score_rows({0, later.begin}, x.value, head, targets, weights, term, dx);
  tape.use(head);
  tape.record([later, input = postponed > 0 ? x.value : Tensor(), &head, targets, weights, term, dx,
               grad = x.grad] {
    score_rows(later, input, head, targets, weights, term, dx);
    grad->add(dx);
  });
}

}  // namespace moiety::ops
