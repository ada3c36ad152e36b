#include "runtime/ops/elementwise.h"

#include "runtime/kernels/gating.h"
#include "runtime/kernels/scaling.h"
#include "runtime/math/arithmetic.h"

namespace moiety::ops {

Var add(Tape& tape, const Var& a, const Var& b) {
  Var out(a.value.like());
  add_into(out.value, a.value, b.value);
  tape.record({a, b}, {out}, [da = a.grad, db = b.grad, dout = out.grad] {
    const Tensor gradient = dout->take();
    da->add(gradient);
    db->add(gradient);
  });
  return out;
}

Var cast(Tape& tape, const Var& x, DType dtype) {
  if (x.value.dtype() == dtype) return x;
  Var out(converted(x.value, dtype));
  tape.record({x}, {out}, [dx = x.grad, dout = out.grad, original = x.value.dtype()] {
    dx->add(converted(dout->take(), original));
  });
  return out;
}

Var swiglu(Tape& tape, const Var& x) {
  require(x.value.width() % 2 == 0, "swiglu: the width is odd");
  const int64_t width = x.value.width() / 2;
  Var out(x.value.like({x.value.rows(), width}));
  Stream& stream = x.value.device().compute();
  stream.launch(out.value.grid(), kernels::SwiGlu{x.value.matrix(), out.value.matrix(), width});
  tape.record({x}, {out}, [&stream, x, width, dout = out.grad] {
    const Tensor dy = dout->take();
    const Tensor dx = x.value.like();
    stream.launch(dy.grid(), kernels::SwiGluBackward{
                                 {x.value.matrix(), {}, width}, dy.matrix(), dx.matrix(), nullptr});
    x.grad->add(dx);
  });
  return out;
}

Var gate_rows(Tape& tape, const Var& x, const Var& logits) {
  require(logits.value.size() == x.value.rows() && logits.value.dtype() == x.value.dtype(),
          "gate_rows: each row needs one logit of its own type");
  Var out(x.value.like());
  Stream& stream = x.value.device().compute();
  const kernels::GateRows forward{x.value.matrix(), logits.value.matrix(), out.value.matrix(),
                                  x.value.width()};
  stream.launch(x.value.grid(), forward);
  tape.record({x, logits}, {out}, [&stream, x, logits, forward, dout = out.grad] {
    const Tensor dy = dout->take();
    const Tensor dx = x.value.like();
    const Tensor dlogits = logits.value.like();
    stream.launch(dy.grid(),
                  kernels::GateRowsBackward{forward, dy.matrix(), dx.matrix(), dlogits.matrix()});
    x.grad->add(dx);
    logits.grad->add(dlogits);
  });
  return out;
}

Var scale(Tape& tape, const Var& x, double factor) {
  if (factor == 1) return x;
  const auto apply = [factor](const Tensor& in) {
    Tensor result = in.like();
    in.device().compute().launch(in.grid(),
                                 kernels::ScaleRows{.in = in.matrix(),
                                                    .out = result.matrix(),
                                                    .factor = nullptr,
                                                    .width = in.width(),
                                                    .constant = static_cast<float>(factor)});
    return result;
  };
  Var out(apply(x.value));
  tape.record({x}, {out}, [apply, dx = x.grad, dout = out.grad] { dx->add(apply(dout->take())); });
  return out;
}

Var scale(Tape& tape, const Var& x, const Parameter& factor) {
  Var out(x.value.like());
  Stream& stream = x.value.device().compute();
  stream.launch(x.value.grid(), kernels::ScaleRows{x.value.matrix(), out.value.matrix(),
                                                   factor.value().data<float>(), x.value.width()});
  tape.record({x, factor}, {out},
              [&stream, &factor, input = factor.requires_grad() ? x.value : Tensor(), dx = x.grad,
               dout = out.grad] {
                const Tensor dy = dout->take();
                const Tensor scaled = dy.like();
                const Tensor products(dy.device(), DType::kF32, {dy.rows(), 1});
                stream.launch(
                    dy.grid(),
                    kernels::ScaleRows{dy.matrix(), scaled.matrix(), factor.value().data<float>(),
                                       dy.width(), input.matrix(), products.data<float>()});
                if (factor.requires_grad()) add_column_sums(factor.grad(), products);
                dx->add(scaled);
              });
  return out;
}

Tensor dropout_keys(Device& device, const std::vector<uint64_t>& keys) {
  Tensor words(device, DType::kI32, {std::ssize(keys), 2});
  device.compute().upload(words.raw(), keys.data(), words.bytes());
  return words;
}

Var dropout(Tape& tape, const Var& x, double rate, const Tensor& keys, uint64_t site) {
  require(keys.size() == 2 * x.value.rows(), "dropout: each row needs a key");
  constexpr double kLevels = 65536;
  const auto dropped = static_cast<uint32_t>(rate * kLevels);
  const auto apply = [keys, site, dropped](const Tensor& in) {
    Tensor result = in.like();
    in.device().compute().launch(
        in.grid(),
        kernels::Dropout{in.matrix(), result.matrix(), keys.data<int32_t>(), site, in.width(),
                         dropped, static_cast<float>(kLevels / (kLevels - dropped))});
    return result;
  };
  Var out(apply(x.value));
  tape.record({x}, {out}, [apply, dx = x.grad, dout = out.grad] { dx->add(apply(dout->take())); });
  return out;
}

Var scale_columns(Tape& tape, const Var& x, const Parameter& scales) {
  const auto apply = [&scales, x](const Tensor& in, const Tensor& products) {
    Tensor out = in.like();
    in.device().compute().launch(
        in.grid(), kernels::ScaleColumns{in.matrix(), out.matrix(), fp32_values(&scales),
                                         in.width(), x.value.matrix(), products.matrix()});
    return out;
  };
  Var out(apply(x.value, {}));
  tape.record({x, scales}, {out}, [apply, &scales, dx = x.grad, dout = out.grad] {
    const Tensor dy = dout->take();
    const Tensor products =
        scales.requires_grad() ? Tensor(dy.device(), DType::kF32, dy.shape()) : Tensor();
    dx->add(apply(dy, products));
    if (products.defined()) add_column_sums(scales.grad(), products);
  });
  return out;
}

void squared_error(Tape& tape, const Var& guesses, const Tensor& targets, const Tensor& weights,
                   const LossTerm& term) {
  const Tensor& x = guesses.value;
  require(x.dtype() == DType::kF32 && targets.size() == x.size() && weights.size() == x.rows(),
          "squared_error: the shapes do not agree");
  const Tensor dx = x.like();
  const Tensor losses = x.like({x.rows()});
  x.device().compute().launch(x.grid(), kernels::SquaredError{x.matrix(),
                                                              {targets.data<float>(), x.width()},
                                                              dx.matrix(),
                                                              weights.data<float>(),
                                                              losses.data<float>(),
                                                              x.width(),
                                                              term.gradient_scale()});
  term.add(tape, losses);
  tape.record({guesses}, {}, [dx, grad = guesses.grad] { grad->add(dx); });
}

}  // namespace moiety::ops
