#include "runtime/ops/linear.h"

#include "runtime/kernels/elementwise.h"
#include "runtime/ops/arithmetic.h"

namespace moiety::ops {

LinearMap map_of(const Parameter& parameter) {
  const int64_t inputs = parameter.shape.at(1);
  return {{parameter.value.raw(), inputs, parameter.value.dtype()}, parameter.shape[0], inputs};
}

Var linear(Tape& tape, const Var& x, const Parameter& weight, const Parameter* bias) {
  const LinearMap map = map_of(weight);
  require(x.value.width() == map.inputs, "linear: ", weight.name, " takes ", map.inputs,
          " columns, not ", x.value.width());
  const int64_t rows = x.value.rows();
  Var out(x.value.like({rows, map.outputs}));
  Stream& stream = x.value.device().compute();
  stream.gemm(map.apply(rows, x.value.matrix(), out.value.matrix()));
  tape.use(weight);
  if (bias != nullptr) {
    stream.launch(out.value.grid(),
                  kernels::AddBias{out.value.matrix(), bias->value.data<float>(), map.outputs});
    tape.use(*bias);
  }
  tape.record([&stream, &weight, bias, map, rows, x, dout = out.grad] {
    const Tensor dy = dout->take();
    const Tensor dx = x.value.like();
    stream.gemm(map.input_gradient(rows, dy.matrix(), dx.matrix()));
    stream.gemm(map.add_weight_gradient(rows, dy.matrix(), x.value.matrix(), weight.grad.matrix()));
    if (bias != nullptr) add_column_sums(bias->grad, dy);
    x.grad->add(dx);
  });
  return out;
}

}  // namespace moiety::ops
