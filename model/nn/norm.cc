#include "model/nn/norm.h"

#include "model/batch.h"
#include "runtime/ops/elementwise.h"
#include "runtime/ops/linear.h"

namespace moiety {

Norm::Norm(const config::Model& model, const std::string& name, const Declarer& declare)
    : epsilon_(static_cast<float>(model.norm_epsilon())),
      weight_(&declare.ones(name, model.width())) {
  if (model.norm().kind() == config::Norm::LAYER) {
    bias_ = &declare.zeros(name + "_bias", model.width());
  }
  if (model.norm().modality_offsets()) {
    offsets_ = &declare.zeroed().matrix(name + "_offsets", model.width(), kModalities);
  }
}

Norm::Norm(int64_t width, double epsilon, const std::string& name, const Declarer& declare)
    : epsilon_(static_cast<float>(epsilon)),
      weight_(&declare.ones(name, width)),
      bias_(&declare.zeros(name + "_bias", width)) {}

Var Norm::forward(Tape& tape, ops::Residual& residual, const RowKinds& kinds) const {
  Var normed = ops::add_and_norm(tape, residual, *weight_, epsilon_, bias_);
  if (offsets_ == nullptr) return normed;
  return ops::add(tape, normed, ops::linear(tape, ops::constant(kinds.one_hot), *offsets_));
}

Var Norm::of(Tape& tape, const Var& x, const RowKinds& kinds) const {
  ops::Residual alone{x};
  return forward(tape, alone, kinds);
}

Junction::Junction(const config::Model& model, const std::string& sublayer, uint64_t site,
                   const Declarer& declare)
    : placement_(model.norm().placement()),
      dropout_(model.dropout()),
      site_(site),
      norm_(model, sublayer + "_norm", declare) {
  if (placement_ != config::Norm::SANDWICH) return;
  output_norm_ = model.norm().shared() ? norm_ : Norm(model, sublayer + "_output_norm", declare);
}

Var Junction::enter(const Pass& pass, ops::Residual& residual) const {
  if (placement_ != config::Norm::POST) return norm_.forward(pass.tape, residual, pass.kinds);
  residual = {total_of(pass.tape, residual)};
  return residual.sum;
}

void Junction::leave(const Pass& pass, ops::Residual& residual, Var output) const {
  if (output_norm_) output = output_norm_->of(pass.tape, output, pass.kinds);
  if (pass.dropout_keys.defined()) {
    output = ops::dropout(pass.tape, output, dropout_, pass.dropout_keys, site_);
  }
  residual.branch = std::move(output);
  if (placement_ == config::Norm::POST) residual = {norm_.forward(pass.tape, residual, pass.kinds)};
}

Var total_of(Tape& tape, const ops::Residual& residual) {
  return residual.branch.defined() ? ops::add(tape, residual.sum, residual.branch) : residual.sum;
}

}  // namespace moiety
