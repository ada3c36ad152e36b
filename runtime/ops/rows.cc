#include "runtime/ops/rows.h"

namespace moiety::ops {
namespace {

using Gradients = std::vector<std::shared_ptr<Gradient>>;

Tensor joined(const std::vector<Tensor>& parts) {
  int64_t rows = 0;
  for (const Tensor& part : parts) rows += part.rows();
  Tensor whole = parts.front().like({rows, parts.front().width()});
  std::byte* next = whole.raw();
  for (const Tensor& part : parts) {
    whole.device().compute().copy(next, part.raw(), part.bytes());
    next += part.bytes();
  }
  return whole;
}

}  // namespace

std::vector<Var> split_rows(Tape& tape, const Var& x, int64_t count) {
  std::vector<Var> parts;
  Gradients dparts;
  for (int64_t index = 0; index < count; ++index) {
    const Range rows = Range{0, x.value.rows()}.part(index, count);
    dparts.push_back(parts.emplace_back(x.value.slice(rows)).grad);
  }
  tape.record({x}, {parts.begin(), parts.end()}, [dparts, dx = x.grad] {
    std::vector<Tensor> gradients;
    for (const auto& dpart : dparts) gradients.push_back(dpart->take());
    dx->add(joined(gradients));
  });
  return parts;
}

Var join_rows(Tape& tape, const std::vector<Var>& parts) {
  std::vector<Tensor> values;
  Gradients dparts;
  std::vector<int64_t> starts{0};
  for (const Var& part : parts) {
    values.push_back(part.value);
    dparts.push_back(part.grad);
    starts.push_back(starts.back() + part.value.rows());
  }
  Var out(joined(values));
  tape.record({parts.begin(), parts.end()}, {out}, [dparts, starts, dout = out.grad] {
    const Tensor dy = dout->take();
    for (size_t i = 0; i < dparts.size(); ++i) dparts[i]->add(dy.slice({starts[i], starts[i + 1]}));
  });
  return out;
}

}  // namespace moiety::ops
