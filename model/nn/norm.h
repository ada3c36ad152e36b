#pragma once

#include "model/nn/pass.h"
#include "model/nn/scope.h"
#include "runtime/ops/norm.h"

namespace moiety {

struct NormSpec {
  int64_t width;
  double epsilon;
  bool has_bias = true;  // LayerNorm if so, and otherwise RMSNorm
  bool modality_offsets = false;
  bool zero_centered = false;

  bool operator==(const NormSpec&) const = default;
};

class Norm {
 public:
  Norm(const NormSpec& spec, const std::string& name, const Scope& scope);

  // Adds the branch to the residual first, in the same kernel.
  Var forward(Tape& tape, const Pass& pass, ops::Residual& residual) const;
  Var forward(Tape& tape, const Pass& pass, const Var& x) const {
    ops::Residual alone{x};
    return forward(tape, pass, alone);
  }

 private:
  float epsilon_;
  const Parameter* weight_;
  const Parameter* bias_ = nullptr;
  const Parameter* offsets_ = nullptr;
};

}  // namespace moiety
