#pragma once

#include <optional>

#include "model/moe/router.h"
#include "model/nn/mlp.h"
#include "parallel/experts/dispatch.h"

namespace moiety {

class MoeLayer {
 public:
  MoeLayer(const config::Model& model, ExpertGroup& group, const Declarer& declare);

  // One pass through the layer, in the stages of a Dispatch. The pass must outlive it.
  class Visit {
   public:
    // `saved` is empty, or filled in by the visit that this one recomputes.
    Visit(const MoeLayer& layer, const Pass& pass, const Var& x, SavedRouting& saved);

    void run_experts() { dispatch_->run_experts(); }
    Var output();

   private:
    const Pass& pass_;
    Var gates_;
    LossTerm diversity_{.total = {}, .weight = 0};
    bool compares_outputs_;
    std::optional<Dispatch> dispatch_;
    Var shared_;
  };

  // All stages at once.
  Var forward(const Pass& pass, const Var& x) const;

  const Router& router() const { return router_; }

 private:
  Var shared_output(const Pass& pass, const Var& x) const;

  ExpertGroup& group_;
  Router router_;
  int index_ = 0;  // among MoE layers
  std::optional<FeedForward> shared_;
  const Parameter* shared_gate_ = nullptr;
};

}  // namespace moiety
