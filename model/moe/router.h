#pragma once

#include <span>

#include "model/nn/linear.h"
#include "model/nn/pass.h"

namespace moiety {

struct RouterSpec {
  int32_t experts, identity, top_k;
  double budget;  // real experts for a token, on average
  bool by_sigmoid, renormalize;
  int32_t groups, top_groups;
  bool groups_by_best;
  double gate_scale;
  bool logit_bias;
  bool selection_bias;
  double bias_rate, capacity_factor;
  bool expert_scales;
  std::vector<Range> by_modality, balanced_sets;  // see expert_sets.h

  int32_t outputs() const { return experts + identity; }
  bool operator==(const RouterSpec&) const = default;
};

// Top-k routing. It works in fp32 at any precision, since near ties are common.
class Router {
 public:
  struct Choices {
    Tensor all;      // int32 [tokens, k]
    Tensor experts;  // the same, with kNone for a dropped choice or an identity expert
    Var gates;       // fp32 [tokens, k]
  };

  Router(const RouterSpec& spec, int64_t width, const Scope& scope);

  int layer() const { return layer_; }  // among the MoE layers
  Choices forward(Tape& tape, const Pass& pass, const Var& x) const;
  Cost cost(const Workload& work) const;
  // Moves the selection bias against a step's global load inside each set of experts. `chosen` is
  // [MoE layers, outputs], as counted before dropping.
  void update_bias(std::span<const double> chosen) const;

 private:
  RouterSpec spec_;
  int layer_;
  Linear logits_;
  const Parameter* logit_bias_ = nullptr;
  const Parameter* expert_scales_ = nullptr;
  Parameter* bias_ = nullptr;  // the selection bias
};

}  // namespace moiety
