#include "runtime/ops/norm.h"

#include "runtime/kernels/layer_norm.h"
#include "runtime/kernels/scaling.h"
#include "runtime/math/arithmetic.h"

namespace moiety::ops {

Tensor norm_scales(const Parameter& weight) {
  if (!weight.zero_centered) return weight.value();
  Tensor scales = weight.value().like();
  scales.device().compute().launch(
      {1, scales.size()},
      kernels::AddOne{weight.value().data<float>(), scales.data<float>(), scales.size()});
  return scales;
}

Var add_and_norm(Tape& tape, Residual& residual, const Parameter& weight, float epsilon,
                 const Parameter* bias) {
  const Residual before = residual;
  const Tensor& x = before.sum.value;
  require(x.width() == weight.size(), "norm: ", weight.name, " does not fit its input");
  const bool adds = before.branch.defined();
  require(!adds || before.branch.value.shape() == x.shape(), "norm: the branch's shape differs");
  residual = {Var(adds ? x.like() : x)};
  Var out(x.like());
  Stream& stream = x.device().compute();
  const Tensor scales = norm_scales(weight);
  const kernels::RmsNorm forward{x.matrix(),
                                 before.branch.value.matrix(),
                                 residual.sum.value.matrix(),
                                 out.value.matrix(),
                                 scales.data<float>(),
                                 x.width(),
                                 epsilon};
  if (bias == nullptr) {
    stream.launch(x.grid(), forward);
  } else {
    stream.launch(x.grid(), kernels::LayerNorm{forward, bias->value().data<float>()});
  }
  tape.record({before.sum, before.branch, weight, bias}, {out, residual.sum},
              [&stream, &weight, bias, epsilon, sum = residual.sum, dout = out.grad,
               dx = before.sum.grad, dbranch = before.branch.grad] {
                const Tensor gradient = dout->take_to_overwrite();
                const Tensor parts(
                    gradient.device(), DType::kF32,
                    {divide_up(gradient.rows(), kernels::kNormRowsPerTeam), gradient.width()});
                const Grid grid{parts.rows(), parts.width(), gradient.dtype()};
                const Tensor scales_now = norm_scales(weight);
                const kernels::RmsNormBackward backward{
                    sum.value.matrix(), gradient.matrix(), sum.grad->sum().matrix(),
                    gradient.matrix(),  parts.matrix(),    scales_now.data<float>(),
                    gradient.rows(),    gradient.width(),  epsilon};
                if (bias == nullptr) {
                  stream.launch(grid, backward);
                } else {
                  const Tensor bias_parts = parts.like();
                  stream.launch(grid, kernels::LayerNormBackward{backward, bias_parts.matrix()});
                  if (bias->requires_grad()) add_column_sums(bias->grad(), bias_parts);
                }
                if (weight.requires_grad()) add_column_sums(weight.grad(), parts);
                dx->add(gradient);
                if (dbranch) dbranch->add(gradient);
              });
  return out;
}

Var group_norm(Tape& tape, const Var& x, int64_t positions, int64_t groups, const Parameter& weight,
               const Parameter& bias, float epsilon) {
  const int64_t width = x.value.width();
  require(x.value.rows() % positions == 0 && width % groups == 0 && width == weight.size(),
          "group_norm: ", weight.name, " does not fit its input");
  const Grid grid{x.value.rows() / positions, width, x.value.dtype()};
  const Tensor means(x.value.device(), DType::kF32, {grid.rows, width});
  const Tensor scales = means.like();
  Var out(x.value.like());
  Stream& stream = x.value.device().compute();
  const kernels::GroupNorm forward{x.value.matrix(),
                                   out.value.matrix(),
                                   means.matrix(),
                                   scales.matrix(),
                                   weight.value().data<float>(),
                                   bias.value().data<float>(),
                                   positions,
                                   width,
                                   groups,
                                   epsilon};
  stream.launch(grid, forward);
  tape.record({x, weight, bias}, {out},
              [&stream, &weight, &bias, x, means, scales, grid, forward, dout = out.grad] {
                kernels::GroupNorm now = forward;
                now.weight = weight.value().data<float>();
                now.bias = bias.value().data<float>();
                const Tensor gradient = dout->take_to_overwrite();
                const Tensor dweights = means.like();
                const Tensor dbiases = means.like();
                const Tensor scratch = means.like({grid.rows, 2 * grid.width});
                stream.launch(grid,
                              kernels::GroupNormBackward{now, gradient.matrix(), dweights.matrix(),
                                                         dbiases.matrix(), scratch.matrix()});
                if (weight.requires_grad()) add_column_sums(weight.grad(), dweights);
                if (bias.requires_grad()) add_column_sums(bias.grad(), dbiases);
                x.grad->add(gradient);
              });
  return out;
}

Var unit_length(Tape& tape, const Var& x) {
  const auto apply = [input = x.value](const Tensor& dout) {
    Tensor result = input.like();
    input.device().compute().launch(
        input.grid(),
        kernels::UnitLength{input.matrix(), dout.matrix(), result.matrix(), input.width()});
    return result;
  };
  Var out(apply({}));
  tape.record({x}, {out}, [apply, dx = x.grad, dout = out.grad] { dx->add(apply(dout->take())); });
  return out;
}

}  // namespace moiety::ops
