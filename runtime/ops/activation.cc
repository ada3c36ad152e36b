#include "runtime/ops/activation.h"

#include "runtime/math/arithmetic.h"
#include "runtime/ops/learning.h"

namespace moiety::ops {

Var activate(Tape& tape, const Var& x, const Activation& activation, bool gated,
             const Tensor& kinds) {
  require(!gated || x.value.width() % 2 == 0, "activate: the width is odd");
  const int64_t width = x.value.width() / (gated ? 2 : 1);
  const auto use = [&](const Parameter* parameter) -> const float* {
    if (parameter == nullptr) return nullptr;
    tape.use(*parameter);
    return parameter->value.data<float>();
  };
  Var out(x.value.like({x.value.rows(), width}));
  const kernels::Activate forward{x.value.matrix(),
                                  out.value.matrix(),
                                  width,
                                  gated,
                                  activation.fixed,
                                  use(activation.beta),
                                  use(activation.logits),
                                  kinds.data<int32_t>()};
  x.value.device().compute().launch(out.value.grid(), forward);
  tape.record([x, activation, kinds, forward, dout = out.grad] {
    const Tensor dy = dout->take();
    const Tensor dx = x.value.like();
    const auto parts_of = [&](const Parameter* parameter) {
      return requires_grad(parameter)
                 ? Tensor::zeros(dy.device(), DType::kF32, {dy.rows(), parameter->size()})
                 : Tensor();
    };
    const Tensor dbetas = parts_of(activation.beta);
    const Tensor dlogits = parts_of(activation.logits);
    dy.device().compute().launch(
        dy.grid(), kernels::ActivateBackward{forward, dy.matrix(), dx.matrix(), dbetas.matrix(),
                                             dlogits.matrix()});
    if (requires_grad(activation.beta)) add_column_sums(activation.beta->grad, dbetas);
    if (requires_grad(activation.logits)) add_column_sums(activation.logits->grad, dlogits);
    x.grad->add(dx);
  });
  return out;
}

}  // namespace moiety::ops
