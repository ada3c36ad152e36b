#pragma once

#include <span>

#include "model/config/architecture.h"
#include "model/nn/pass.h"
#include "model/nn/scope.h"

namespace moiety {

// Chooses experts. It works in fp32 at any precision, since near ties are common.
class Router {
 public:
  struct Choices {
    Tensor experts;  // int32 [tokens, k], with kNone for a dropped choice
    Var gates;
  };

  // `index` counts MoE layers.
  Router(const config::Model& model, int index, const Declarer& declare);

  // In training, also adds the router's losses and load to the objective.
  Choices forward(const Pass& pass, const Var& x) const;

  // Moves the selection bias against a step's global load inside each set of experts, as counted
  // before dropping.
  void update_bias(std::span<const double> chosen) const;

 private:
  void add_to_objective(const Pass& pass, const ops::Routing& routing) const;

  config::Router settings_;
  int index_;
  std::vector<Range> by_modality_, sets_;
  Parameter& weight_;
  Parameter* bias_ = nullptr;
};

}  // namespace moiety
