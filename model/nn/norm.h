#pragma once

#include <optional>

#include "model/config/architecture.h"
#include "model/nn/pass.h"
#include "model/nn/scope.h"
#include "runtime/ops/norm.h"

namespace moiety {

class Norm {
 public:
  // One of the decoder's.
  Norm(const config::Model& model, const std::string& name, const Declarer& declare);
  // A plain LayerNorm.
  Norm(int64_t width, double epsilon, const std::string& name, const Declarer& declare);

  // Adds the branch to the residual stream first.
  Var forward(Tape& tape, ops::Residual& residual, const RowKinds& kinds = {}) const;
  Var of(Tape& tape, const Var& x, const RowKinds& kinds = {}) const;

 private:
  float epsilon_;
  const Parameter* weight_;
  const Parameter* bias_ = nullptr;
  const Parameter* offsets_ = nullptr;
};

// What surrounds a sublayer of the decoder: its norms, wherever they are placed, and dropout.
class Junction {
 public:
  // `site` tells its dropout from that of every other.
  Junction(const config::Model& model, const std::string& sublayer, uint64_t site,
           const Declarer& declare);

  // The sublayer's input.
  Var enter(const Pass& pass, ops::Residual& residual) const;
  void leave(const Pass& pass, ops::Residual& residual, Var output) const;

 private:
  config::Norm::Placement placement_;
  double dropout_;
  uint64_t site_;
  Norm norm_;
  std::optional<Norm> output_norm_;
};

// The residual stream as one tensor.
Var total_of(Tape& tape, const ops::Residual& residual);

}  // namespace moiety
