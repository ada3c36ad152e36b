#pragma once

#include "model/nn/linear.h"
#include "model/nn/module.h"

namespace moiety {

struct CrossAttentionSpec {
  using Built = class CrossAttention;

  int64_t width;
  Heads heads;
  float scale;                              // of the scores
  std::optional<double> initial_gate = {};  // of a learned factor on the output, as in Flamingo

  bool operator==(const CrossAttentionSpec&) const = default;
};

// Rows attend to the pass's context, which has their own width. Nothing here has a bias or knows a
// position, so a row with no context gets zeros.
class CrossAttention final : public Module {
 public:
  CrossAttention(const CrossAttentionSpec& spec, const Scope& scope);

  AsyncVar forward(Tape& tape, const Pass& pass, const Var& x) const override;
  Cost cost(const Workload& work) const override;

 private:
  Var keys_and_values(Tape& tape, const Pass& pass) const;

  CrossAttentionSpec spec_;
  std::string site_;
  Linear query_, key_value_, output_;
  const Parameter* gate_ = nullptr;
};

}  // namespace moiety
