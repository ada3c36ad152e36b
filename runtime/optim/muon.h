#pragma once

#include "runtime/optim/adamw.h"

namespace moiety {

// Nesterov momentum, orthogonalised by five Newton-Schulz steps, for each matrix inside a block. As
// in Moonlight, a step is scaled to the size of AdamW's, which updates all other parameters.
class Muon final : public Optimizer {
 public:
  explicit Muon(AdamW others) : others_(std::move(others)) {}

  std::vector<std::string> state_of(const Parameter& parameter) const override {
    if (needs_whole_matrices(parameter)) return {"momentum"};
    return others_.state_of(parameter);
  }
  bool needs_whole_matrices(const Parameter& parameter) const override {
    return parameter.hidden && parameter.shape[0] > 1;
  }
  double flops(MatrixShape shape) const override;
  int64_t scratch_bytes(MatrixShape shape, int64_t count, DType precision, const Tiling& tiling,
                        int workers) const override;
  void apply(const std::vector<Update>& updates) const override;

 private:
  AdamW others_;
};

}  // namespace moiety
