#pragma once

#include "model/moe/router.h"
#include "model/nn/mlp.h"
#include "model/nn/norm.h"

namespace moiety {

struct MoeSpec {
  using Built = class Moe;

  int64_t width;
  RouterSpec router;
  MlpSpec expert;
  std::optional<MlpSpec> shared = {};  // all shared experts as one
  bool shared_gate = false;
  bool latent = false;  // whether the routed experts work between two projections that they share
  // If given, the input is not normed yet. The router and both kinds of experts each norm it, and
  // the experts their results.
  std::optional<NormSpec> own_norms = {};

  bool operator==(const MoeSpec&) const = default;
};

// A mixture of experts: Σ gate · expert(x) over a token's top k, plus the shared experts.
class Moe final : public Module {
 public:
  Moe(const MoeSpec& spec, const Scope& scope);

  AsyncVar forward(Tape& tape, const Pass& pass, const Var& x) const override;
  Cost cost(const Workload& work) const override;

  const Router& router() const { return router_; }

 private:
  struct OwnNorms {
    Norm of_router, routed_input, routed_result, shared_input, shared_result;
  };

  Var routed_input(Tape& tape, const Pass& pass, const Var& x) const;
  Var routed_output(Tape& tape, const Pass& pass, Var mixed) const;
  Var shared_output(Tape& tape, const Pass& pass, const Var& x) const;

  MoeSpec spec_;
  Router router_;
  Mlp experts_;
  std::optional<Mlp> shared_;
  std::optional<Linear> shared_gate_;
  std::optional<Linear> to_latent_, from_latent_;
  std::optional<OwnNorms> norms_;
};

// On average, how many of `groups` equal groups of experts a token's k choices fall into.
double groups_reached(int64_t experts, int64_t k, int64_t groups);

}  // namespace moiety
