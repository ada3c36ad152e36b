#include "model/decoder/task_heads.h"

#include <cmath>

#include "runtime/ops/cross_entropy.h"
#include "runtime/ops/elementwise.h"
#include "runtime/ops/norm.h"
#include "runtime/ops/row_mix.h"

namespace moiety {

TaskHeads::TaskHeads(const config::Model& model, const Declarer& declare)
    : settings_(model.heads()) {
  if (settings_.classes() > 0) {
    classifier_ = &declare.matrix("classifier", settings_.classes(), model.width());
  }
  if (settings_.actions() > 0) {
    action_.emplace(settings_.actions(), model.width(), declare.within("action"));
    action_->weight.always_fp32 = true;  // bf16 would round an action to two digits
  }
  if (settings_.contrastive_width() > 0) {
    const Declarer inner = declare.within("contrastive");
    media_projection_ = &inner.matrix("media", settings_.contrastive_width(), model.width());
    text_projection_ = &inner.matrix("text", settings_.contrastive_width(), model.width());
    log_scale_ = &inner.filled("log_scale", 1, -std::log(settings_.contrastive_temperature()));
  }
}

Var TaskHeads::pooled(Tape& tape, const Var& states, const std::vector<Range>& stretches) const {
  ops::RowMix mix;
  for (Range rows : stretches) {
    if (settings_.pooling() == config::OutputHeads::LAST) {
      rows.begin = larger(rows.begin, rows.end - 1);
    }
    mix.add_mean(rows);
  }
  return ops::mix_rows(tape, states, std::move(mix));
}

Var TaskHeads::pooled_prompts(Tape& tape, const Var& states, const Batch& batch) const {
  std::vector<Range> prompts;
  for (const Example& example : batch.examples) prompts.push_back(example.prompt);
  return pooled(tape, states, prompts);
}

Var TaskHeads::actions_of(Tape& tape, const Var& pooled_states) const {
  return action_->forward(tape, ops::cast(tape, pooled_states, DType::kF32));
}

void TaskHeads::add_action_loss(Tape& tape, const Var& pooled_states, const Batch& batch,
                                const LossTerm& term) const {
  std::vector<float> targets;
  std::vector<float> weights;
  for (const Example& example : batch.examples) {
    require(example.action.empty() || std::ssize(example.action) == settings_.actions(),
            "an action does not fit model.heads.actions");
    weights.push_back(example.action.empty() ? 0.0F : example.weight);
    targets.insert(targets.end(), example.action.begin(), example.action.end());
    targets.resize(weights.size() * settings_.actions());
  }
  Device& device = pooled_states.value.device();
  ops::squared_error(tape, actions_of(tape, pooled_states), Tensor::from_host(device, targets),
                     Tensor::from_host(device, weights), term);
}

void TaskHeads::add_losses(Tape& tape, const Var& states, const Batch& batch,
                           const Objective& objective) const {
  const bool classifies = classifier_ != nullptr && objective.classifier.total.defined();
  const bool acts = action_ && objective.action.total.defined();
  if (!classifies && !acts) return;
  const Var x = pooled_prompts(tape, states, batch);
  if (acts) add_action_loss(tape, x, batch, objective.action);
  if (!classifies) return;
  std::vector<int32_t> labels;
  std::vector<float> weights;
  for (const Example& example : batch.examples) {
    require(example.label < settings_.classes(), "a label does not fit model.heads.classes");
    labels.push_back(example.label);
    weights.push_back(example.weight);
  }
  Device& device = x.value.device();
  ops::head_cross_entropy(tape, x, *classifier_, Tensor::from_host(device, labels),
                          objective.classifier, 0, Tensor::from_host(device, weights));
}

Predictions TaskHeads::predict(const Tensor& states, const Batch& batch) const {
  Tape tape(false);
  const Var x = pooled_prompts(tape, Var(states), batch);
  Predictions result;
  if (classifier_ != nullptr) {
    result.logits = ops::fp32_outputs(x.value, *classifier_).to_host<float>();
  }
  if (action_) result.actions = actions_of(tape, x).value.to_host<float>();
  return result;
}

Embeddings TaskHeads::embed(Tape& tape, const Var& media, const Var& text) const {
  require(log_scale_ != nullptr, "the model has no model.heads.contrastive_width");
  tape.use(*log_scale_);
  const auto project = [&](const Var& x, const Parameter& projection) {
    return ops::unit_length(tape, ops::cast(tape, ops::linear(tape, x, projection), DType::kF32));
  };
  return {project(media, *media_projection_), project(text, *text_projection_)};
}

}  // namespace moiety
