#pragma once

#include "model/decoder/task_heads.h"
#include "model/nn/norm.h"
#include "parallel/schedule/residual_stream.h"
#include "runtime/ops/cross_entropy.h"

namespace moiety {

// The final norm, and the heads that read its states. Losses decide which of those run.
class Head {
 public:
  Head(const config::Model& model, const Parameter& embedding, const Scope& scope);

  // The final states, [rows, width].
  Var forward(Tape& tape, const Pass& pass, ResidualStream& hidden) const {
    return norm_.forward(tape, pass, hidden.read());
  }
  Cost cost(const Workload& work) const;
  int unit() const { return unit_; }
  const Norm& norm() const { return norm_; }

  // The logits are language_inputs(states) · language_weight()ᵀ, under any cap. Losses never hold
  // them all.
  Var language_inputs(Tape& tape, const Var& states) const {
    return ops::scale(tape, states, logit_scale_);
  }
  const Parameter& language_weight() const;
  ops::OutputHead language() const { return {language_weight(), logit_rows_, logit_cap_}; }
  // See ExecutionOptions::logit_rows.
  void set_logit_rows(int64_t rows) { logit_rows_ = rows; }
  // fp32 [rows, vocabulary], after these rows of the states.
  Tensor logits(const Tensor& states, const std::vector<int32_t>& rows) const;
  // The token with the highest logit after each of them.
  std::vector<int32_t> likeliest_tokens(const Tensor& states, std::span<const int32_t> rows) const;

  const TaskHeads& tasks() const { return tasks_; }

 private:
  int unit_;
  int64_t width_;
  double logit_scale_;
  float logit_cap_;
  Norm norm_;
  const Parameter* language_;  // null if the model predicts no tokens
  TaskHeads tasks_;
  int64_t logit_rows_ = 0;
};

}  // namespace moiety
