#include "runtime/ops/identity_experts.h"

#include "runtime/kernels/identity_experts.h"

namespace moiety::ops {

Tensor real_choices(const Tensor& choices, int32_t experts) {
  Tensor kept = choices.like();
  kept.device().compute().launch(
      {kept.rows()}, kernels::KeepRealChoices{choices.data<int32_t>(), kept.data<int32_t>(),
                                              experts, static_cast<int32_t>(kept.width())});
  return kept;
}

Var add_identity_experts(Tape& tape, const Var& mixed, const Var& x, const Tensor& choices,
                         const Var& gates, int32_t experts) {
  const auto apply = [choices, experts, gates](const Tensor& in, const Tensor& other,
                                               const Tensor& dgates) {
    Tensor out = in.like();
    in.device().compute().launch(
        in.grid(), kernels::AddIdentity{in.matrix(), other.matrix(), out.matrix(),
                                        choices.data<int32_t>(), gates.value.data<float>(), experts,
                                        static_cast<int32_t>(choices.width()), in.width(),
                                        dgates.data<float>()});
    return out;
  };
  Var out(apply(x.value, mixed.value, {}));
  tape.record({mixed, x, gates}, {out}, [apply, x, gates, dmixed = mixed.grad, dout = out.grad] {
    const Tensor dy = dout->take();
    const Tensor dgates = gates.value.like();
    x.grad->add(apply(dy, x.value, dgates));
    gates.grad->add(dgates);
    dmixed->add(dy);
  });
  return out;
}

}  // namespace moiety::ops
