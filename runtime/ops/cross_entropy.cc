#include "runtime/ops/cross_entropy.h"

#include "runtime/kernels/cross_entropy.h"
#include "runtime/ops/arithmetic.h"
#include "runtime/ops/linear.h"

namespace moiety::ops {
namespace {

// With fewer rows, reading the head's weights would take longer than multiplying by them.
constexpr int64_t kFewestRows = 512;

}  // namespace

void head_cross_entropy(Tape& tape, const Var& x, const Parameter& head, const Tensor& targets,
                        const LossTerm& term) {
  const LinearMap map = map_of(head);
  const int64_t rows = x.value.rows();
  require(x.value.width() == map.inputs && targets.size() == rows,
          "cross_entropy: the shapes do not agree");
  Device& device = x.value.device();
  Stream& stream = device.compute();
  const int64_t chunk =
      smaller(rows, larger(kFewestRows, device.tiling().logits / map.outputs / 128 * 128));
  const Tensor logits = x.value.like({chunk, round_up(map.outputs, 16)});
  const Tensor losses(device, DType::kF32, {rows});
  const Tensor dx = tape.recording() ? x.value.like() : Tensor();

  for (int64_t first = 0; first < rows; first += chunk) {
    const int64_t count = smaller(chunk, rows - first);
    const Matrix inputs = x.value.matrix().from(first);
    stream.gemm(map.apply(count, inputs, logits.matrix()));
    stream.launch({count, map.outputs, logits.dtype()},
                  kernels::CrossEntropy{logits.matrix(), targets.data<int32_t>() + first,
                                        losses.data<float>() + first, map.outputs,
                                        term.gradient_scale(), tape.recording()});
    if (!tape.recording()) continue;
    stream.gemm(map.input_gradient(count, logits.matrix(), dx.matrix().from(first)));
    stream.gemm(map.add_weight_gradient(count, logits.matrix(), inputs, head.grad.matrix()));
  }
  add_sum_to_total(term.total, losses, term.scale);
  tape.use(head);
  tape.record([dx, grad = x.grad] { grad->add(dx); });
}

}  // namespace moiety::ops
