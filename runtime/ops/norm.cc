#include "runtime/ops/norm.h"

#include "runtime/kernels/norm.h"
#include "runtime/ops/arithmetic.h"

namespace moiety::ops {

Var add_and_norm(Tape& tape, Residual& residual, const Parameter& weight, float epsilon) {
  const Residual before = residual;
  const Tensor& x = before.sum.value;
  require(x.width() == weight.size(), "norm: ", weight.name, " does not fit its input");
  const bool adds = before.branch.defined();
  require(!adds || before.branch.value.shape() == x.shape(), "norm: the branch's shape differs");
  residual = {Var(adds ? x.like() : x)};
  Var out(x.like());
  Stream& stream = x.device().compute();
  stream.launch(x.grid(), kernels::RmsNorm{x.matrix(), before.branch.value.matrix(),
                                           residual.sum.value.matrix(), out.value.matrix(),
                                           weight.value.data<float>(), x.width(), epsilon});
  tape.use(weight);
  tape.record([&stream, &weight, epsilon, sum = residual.sum, dout = out.grad, dx = before.sum.grad,
               dbranch = before.branch.grad] {
    const Tensor gradient = dout->take_to_overwrite();
    const Tensor parts(gradient.device(), DType::kF32,
                       {divide_up(gradient.rows(), kernels::kNormRowsPerTeam), gradient.width()});
    stream.launch(
        {parts.rows(), parts.width(), gradient.dtype()},
        kernels::RmsNormBackward{sum.value.matrix(), gradient.matrix(), sum.grad->sum().matrix(),
                                 gradient.matrix(), parts.matrix(), weight.value.data<float>(),
                                 gradient.rows(), gradient.width(), epsilon});
    add_column_sums(weight.grad, parts);
    dx->add(gradient);
    if (dbranch) dbranch->add(gradient);
  });
  return out;
}

}  // namespace moiety::ops
