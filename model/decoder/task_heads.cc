#include "model/decoder/task_heads.h"

#include <cmath>

#include "runtime/ops/elementwise.h"
#include "runtime/ops/norm.h"
#include "runtime/ops/row_mix.h"

namespace moiety {

TaskHeads::TaskHeads(const config::Model& model, const Scope& scope)
    : pooling_(model.heads().pooling()) {
  const config::OutputHeads& settings = model.heads();
  if (settings.classes() > 0)
    classifier_ = &scope.matrix("classifier", settings.classes(), model.width());
  if (settings.actions() > 0) {
    action_.emplace(scope, "action", settings.actions(), model.width(), Bias::kNested);
    action_->weight.always_fp32 = true;  // bf16 would round an action to two digits
  }
  if (settings.contrastive_width() > 0) {
    const Scope inner = scope.within("contrastive");
    media_projection_.emplace(inner, "media", settings.contrastive_width(), model.width());
    text_projection_.emplace(inner, "text", settings.contrastive_width(), model.width());
    log_scale_ = &inner.filled("log_scale", 1, -std::log(settings.contrastive_temperature()));
  }
}

Var TaskHeads::pooled(Tape& tape, const Var& states, const std::vector<Range>& ranges) const {
  ops::RowMix mix;
  for (Range rows : ranges) {
    if (pooling_ == config::OutputHeads::LAST) rows.begin = larger(rows.begin, rows.end - 1);
    mix.add_mean(rows);
  }
  return ops::mix_rows(tape, states, std::move(mix));
}

Var TaskHeads::pooled_prompts(Tape& tape, const Var& states, const Batch& batch) const {
  std::vector<Range> prompts;
  for (const Example& example : batch.examples) prompts.push_back(example.prompt);
  return pooled(tape, states, prompts);
}

Var TaskHeads::actions(Tape& tape, const Var& pooled_states) const {
  return action_->forward(tape, ops::cast(tape, pooled_states, DType::kF32));
}

Predictions TaskHeads::predict(const Tensor& states, const Batch& batch) const {
  Tape tape(false);
  const Var x = pooled_prompts(tape, Var(states), batch);
  Predictions result;
  if (classifier_ != nullptr)
    result.logits = ops::fp32_outputs(x.value, *classifier_).to_host<float>();
  if (action_) result.actions = actions(tape, x).value.to_host<float>();
  return result;
}

PairEmbeddings TaskHeads::embed(Tape& tape, const Var& media, const Var& text) const {
  require(log_scale_ != nullptr, "the model has no model.heads.contrastive_width");
  const auto project = [&](const Var& x, const Linear& projection) {
    return ops::unit_length(tape, ops::cast(tape, projection.forward(tape, x), DType::kF32));
  };
  return {project(media, *media_projection_), project(text, *text_projection_)};
}

}  // namespace moiety
