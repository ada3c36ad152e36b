#pragma once

#include <optional>

#include "model/feed_forward.h"
#include "model/router.h"
#include "parallel/dispatch.h"

namespace moiety {

class MoeLayer {
 public:
  // `index` counts MoE layers.
  MoeLayer(const config::Model& model, int index, const ExpertGroup& group,
           const Declarer& declare);

  Var forward(const Pass& pass, const Var& x) const;

  const Router& router() const { return router_; }

 private:
  Var shared_output(Tape& tape, const Var& x) const;

  const ExpertGroup& group_;
  Router router_;
  ops::ExpertWeights experts_;
  std::optional<FeedForward> shared_;
  const Parameter* shared_gate_ = nullptr;
};

}  // namespace moiety
