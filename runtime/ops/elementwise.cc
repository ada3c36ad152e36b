#include "runtime/ops/elementwise.h"

#include "runtime/kernels/gating.h"
#include "runtime/ops/arithmetic.h"

namespace moiety::ops {

Var add(Tape& tape, const Var& a, const Var& b) {
  Var out(a.value.like());
  add_into(out.value, a.value, b.value);
  tape.record([da = a.grad, db = b.grad, dout = out.grad] {
    const Tensor gradient = dout->take();
    da->add(gradient);
    db->add(gradient);
  });
  return out;
}

Var cast(Tape& tape, const Var& x, DType dtype) {
  if (x.value.dtype() == dtype) return x;
  Var out(converted(x.value, dtype));
  tape.record([dx = x.grad, dout = out.grad, original = x.value.dtype()] {
    dx->add(converted(dout->take(), original));
  });
  return out;
}

Var swiglu(Tape& tape, const Var& x) {
  require(x.value.width() % 2 == 0, "swiglu: the width is odd");
  const int64_t width = x.value.width() / 2;
  Var out(x.value.like({x.value.rows(), width}));
  Stream& stream = x.value.device().compute();
  stream.launch(out.value.grid(),
                kernels::SwiGlu{x.value.matrix(), out.value.matrix(), nullptr, nullptr, width});
  tape.record([&stream, x, width, dout = out.grad] {
    const Tensor dy = dout->take();
    const Tensor dx = x.value.like();
    stream.launch(
        dy.grid(),
        kernels::SwiGluBackward{
            {x.value.matrix(), {}, nullptr, nullptr, width}, dy.matrix(), dx.matrix(), nullptr});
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
  tape.record([&stream, x, logits, forward, dout = out.grad] {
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

}  // namespace moiety::ops
