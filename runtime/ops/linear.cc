#include "runtime/ops/linear.h"

#include "runtime/kernels/elementwise.h"
#include "runtime/math/arithmetic.h"
#include "runtime/ops/adapter.h"
#include "runtime/ops/elementwise.h"

namespace moiety::ops {
namespace {

// Writes an fp32 matrix as a sum of bf16 ones, largest first, which start `step` elements apart.
void split_floats(const Tensor& whole, const Tensor& terms, int64_t step) {
  whole.device().compute().launch(
      {whole.rows(), whole.width(), DType::kBF16},
      kernels::SplitFloats{whole.matrix(), terms.matrix(), whole.width(),
                           terms.size() / larger(1, whole.size()), step});
}

// out = added + the terms of `products`, which start `step` elements apart.
void sum_terms(const Tensor& products, int64_t step, const Matrix& added, const Tensor& out) {
  out.device().compute().launch(
      out.grid(), kernels::SumTerms{products.matrix(), added, out.matrix(), out.width(),
                                    products.size() / larger(1, out.size()), step});
}

void check_inputs(const Var& x, const Parameter& weight) {
  require(x.value.width() == weight.shape.at(1), "linear: ", weight.name, " takes ",
          weight.shape[1], " columns, not ", x.value.width());
}

// Writes these of the outputs to the same columns of `y`. `values` is the weight, expanded.
void write_outputs(const Tensor& x, const Parameter& weight, const Tensor& values,
                   const Parameter* bias, Range outputs, const Tensor& y) {
  if (outputs.size() == 0) return;
  Stream& stream = x.device().compute();
  const Matrix own = y.matrix().from(0, outputs.begin);
  const LinearMap map{values.matrix().from(outputs.begin), outputs.size(), x.width(),
                      weight.kind.c_str()};
  stream.gemm(map.apply(x.rows(), x.matrix(), own));
  for (const Adapter& adapter : weight.adapters) {
    AdapterMap part(adapter, false);
    const int64_t first = larger(outputs.begin, adapter.first_row);
    part.b.inputs = smaller(outputs.end, adapter.first_row + part.b.inputs) - first;
    if (part.b.inputs <= 0) continue;
    part.b.weight = part.b.weight.from(0, first - adapter.first_row);
    const Tensor low = y.like({y.rows(), part.low_width()});
    AdapterProducts{part, stream, y.rows(), low.matrix()}.add_output(plain(x.matrix()),
                                                                     y.matrix().from(0, first));
  }
  if (bias == nullptr) return;
  stream.launch({y.rows(), outputs.size(), y.dtype()},
                kernels::AddBias{own, fp32_values(bias) + outputs.begin, outputs.size()});
}

// Calls use(products, their columns of y) for each adapter, with its gradients.
void each_adapter(const Parameter& weight, const Tensor& y, const auto& use) {
  for (const Adapter& adapter : weight.adapters) {
    const AdapterMap map(adapter, true);
    const Tensor low = y.like({y.rows(), map.low_width()});
    use(AdapterProducts{map, y.device().compute(), y.rows(), low.matrix()},
        y.matrix().from(0, adapter.first_row));
  }
}

}  // namespace

QuantizedMatrix quantized_value(const Parameter& weight) {
  return {weight.quantization, weight.shape.at(1), weight.value(), weight.levels};
}

Tensor expanded_value(const Parameter& weight) {
  if (!weight.quantized()) return weight.value();
  return quantized_value(weight).expanded(weight.store->precision());
}

LinearMap map_of(const Parameter& parameter) {
  require(!parameter.quantized(), parameter.name, " must be expanded first");
  const int64_t inputs = parameter.shape.at(1);
  return {{parameter.value().raw(), inputs, parameter.value().dtype()},
          parameter.shape[0],
          inputs,
          parameter.kind.c_str()};
}

Var linear(Tape& tape, const Var& x, const Parameter& weight, const Parameter* bias,
           const DivertedColumns& diverted) {
  check_inputs(x, weight);
  Var out(x.value.like({x.value.rows(), weight.shape[0]}));
  Stream& stream = x.value.device().compute();
  const int64_t split = diverted.to.defined() ? diverted.first : weight.shape[0];
  require(!diverted.to.defined() || diverted.to.shape() == out.value.shape(),
          "linear: the tensor for diverted columns does not fit");
  {
    const Tensor values = expanded_value(weight);
    write_outputs(x.value, weight, values, bias, {0, split}, out.value);
    write_outputs(x.value, weight, values, bias, {split, weight.shape[0]}, diverted.to);
  }

  Tape::Nodes operands;
  add_nodes_of(weight, operands);
  const Tensor input = tape.records(operands) ? x.value : Tensor();
  operands.insert(operands.end(), {x, bias});
  tape.record(operands, {out},
              [&tape, &stream, &weight, bias, input, grad = x.grad, dout = out.grad] {
                const Tensor dy = dout->take();
                const Tensor dx = grad->required ? dy.like({dy.rows(), weight.shape[1]}) : Tensor();
                if (grad->required) {
                  const Tensor values = expanded_value(weight);
                  const LinearMap map{values.matrix(), weight.shape[0], weight.shape[1],
                                      weight.kind.c_str()};
                  stream.gemm(map.input_gradient(dy.rows(), dy.matrix(), dx.matrix()));
                }
                each_adapter(weight, dy, [&](const AdapterProducts& products, Matrix own) {
                  products.add_input_gradient(plain(own), dx.matrix());
                  products.add_weight_gradients(plain(input.matrix()), plain(own));
                });
                if (weight.requires_grad()) {
                  tape.add_weight_gradient({&weight}, [&stream, &weight, dy, input] {
                    stream.gemm(map_of(weight).add_weight_gradient(
                        dy.rows(), dy.matrix(), input.matrix(), weight.grad().matrix()));
                  });
                }
                if (requires_grad(bias)) add_column_sums(bias->grad(), dy);
                grad->add(dx);
              });
  return out;
}

Tensor fp32_outputs(const Tensor& x, const Parameter& weight) {
  Tensor out(x.device(), DType::kF32, {x.rows(), weight.shape.at(0)});
  x.device().compute().gemm(map_of(weight).apply(x.rows(), x.matrix(), out.matrix()));
  return out;
}

// Products of bf16 values are exact in fp32. So one bf16 GEMM with the weight's three terms gives
// what one in fp32 would, many times faster on tensor cores and without an fp32 copy of the input.
Var fp32_linear(Tape& tape, const Var& x, const Parameter& weight, const Parameter* bias) {
  Device& device = x.value.device();
  if (x.value.dtype() == DType::kF32 || !device.tiling().tensor_cores) {
    return linear(tape, cast(tape, x, DType::kF32), weight, bias);
  }
  check_inputs(x, weight);
  Stream& stream = device.compute();
  const LinearMap whole = map_of(weight);
  const int64_t rows = x.value.rows();
  const int64_t outputs = whole.outputs;
  const int64_t inputs = whole.inputs;
  const Tensor terms = x.value.like({3 * outputs, inputs});
  split_floats(weight.value(), terms, outputs * inputs);
  Var out(Tensor(device, DType::kF32, {rows, outputs}));
  const Tensor products = out.value.like({rows, 3 * outputs});
  stream.gemm(LinearMap{terms.matrix(), 3 * outputs, inputs, whole.serves}.apply(
      rows, x.value.matrix(), products.matrix()));
  sum_terms(products, outputs, bias == nullptr ? Matrix{} : Matrix{bias->value().data<float>(), 0},
            out.value);

  tape.record(
      {x, weight, bias}, {out}, [&stream, &weight, bias, terms, outputs, x, dout = out.grad] {
        const Tensor exact = dout->take();
        if (requires_grad(bias)) add_column_sums(bias->grad(), exact);
        const Tensor dy = terms.like({exact.rows(), 2 * outputs});
        split_floats(exact, dy, outputs);
        if (x.requires_grad()) {
          // The largest terms are enough for a gradient in bf16.
          const bool adds = x.grad->sum().defined();
          const Tensor dx = adds ? x.grad->take_to_overwrite() : x.value.like();
          Gemm product =
              LinearMap{terms.matrix(), outputs, terms.width(), weight.kind.c_str()}.input_gradient(
                  dy.rows(), dy.matrix(), dx.matrix());
          product.accumulate = adds;
          stream.gemm(product);
          x.grad->add(dx);
        }
        if (!weight.requires_grad() || dy.rows() == 0) return;
        const Tensor dterms = exact.like({2 * outputs, terms.width()});
        stream.gemm({dterms.rows(), dterms.width(), dy.rows(), transposed(dy.matrix()),
                     plain(x.value.matrix()), plain(dterms.matrix()), false, 1,
                     weight.kind.c_str()});
        sum_terms(dterms, weight.size(), weight.grad().matrix(), weight.grad());
      });
  return out;
}

}  // namespace moiety::ops
