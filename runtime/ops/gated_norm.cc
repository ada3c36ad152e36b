#include "runtime/ops/gated_norm.h"

#include "runtime/kernels/gated_norm.h"
#include "runtime/math/arithmetic.h"

namespace moiety::ops {
namespace {

// Calls fill(the gates' gradient, x's) with the latter holding the output's.
void back_through_gates(const Var& x, const GateColumns& gates, Gradient& dout, const auto& fill) {
  const Tensor dx = dout.take_to_overwrite();
  const Tensor dgates = gates.var.grad->take_to_overwrite();
  fill(dgates.matrix().from(0, gates.first), dx.matrix());
  gates.var.grad->add(dgates);
  x.grad->add(dx);
}

}  // namespace

Var gated_norm(Tape& tape, const Var& x, const GateColumns& gates, const Parameter& weight,
               int64_t groups, float epsilon, bool gates_first) {
  const Tensor& in = x.value;
  const int64_t size = in.width() / groups;
  require(size * groups == in.width() && (weight.size() == size || weight.size() == in.width()),
          "gated_norm: ", weight.name, " does not fit its input");
  const auto kernel_for = [=, &weight](Matrix out) {
    return kernels::GatedNorm{in.matrix(),
                              gates.var.value.matrix().from(0, gates.first),
                              out,
                              weight.value().data<float>(),
                              static_cast<int32_t>(groups),
                              static_cast<int32_t>(size),
                              static_cast<int32_t>(weight.size() == size ? 0 : size),
                              epsilon,
                              gates_first};
  };
  Var out(in.like());
  Stream& stream = in.device().compute();
  stream.launch({in.rows() * groups, size, in.dtype()}, kernel_for(out.value.matrix()));
  tape.record({x, gates.var, weight}, {out}, [=, &stream, &weight, dout = out.grad] {
    using kernels::GatedNormBackward;
    const int64_t blocks = divide_up(in.rows(), GatedNormBackward::kRows);
    const Tensor parts(in.device(), DType::kF32, {blocks, in.width()});
    back_through_gates(x, gates, *dout, [&](Matrix dgates, Matrix gradient) {
      stream.launch({blocks * groups, size, in.dtype()},
                    GatedNormBackward{kernel_for(gradient), dgates, parts.matrix(), in.rows()});
    });
    if (weight.requires_grad())
      add_column_sums(weight.grad(), parts.reshaped({parts.size() / weight.size(), weight.size()}));
  });
  return out;
}

Var gate_elements(Tape& tape, const Var& x, const GateColumns& gates) {
  const auto launch = [in = x.value, gates](Matrix dgates, Matrix out) {
    in.device().compute().launch(
        in.grid(), kernels::GateElements{in.matrix(), gates.var.value.matrix().from(0, gates.first),
                                         out, dgates, in.width()});
  };
  Var out(x.value.like());
  launch({}, out.value.matrix());
  tape.record({x, gates.var}, {out},
              [=, dout = out.grad] { back_through_gates(x, gates, *dout, launch); });
  return out;
}

}  // namespace moiety::ops
