#pragma once

#include <optional>

#include "model/batch.h"
#include "model/config/architecture.h"
#include "model/nn/linear.h"
#include "model/nn/objective.h"

namespace moiety {

// For each of a batch's examples. Each is empty if the model lacks that head.
struct Predictions {
  std::vector<float> logits;   // [examples, classes]
  std::vector<float> actions;  // [examples, actions]
};

// Fp32 [pairs, contrastive width], with rows of length 1.
struct Embeddings {
  Var media, text;
};

// The heads that read pooled states, of which a model may have any or none.
class TaskHeads {
 public:
  TaskHeads(const config::Model& model, const Declarer& declare);

  void add_losses(Tape& tape, const Var& states, const Batch& batch,
                  const Objective& objective) const;
  Predictions predict(const Tensor& states, const Batch& batch) const;

  // One row for each stretch of rows.
  Var pooled(Tape& tape, const Var& states, const std::vector<Range>& stretches) const;
  // Both have a row for each pair.
  Embeddings embed(Tape& tape, const Var& media, const Var& text) const;
  const Parameter& contrastive_scale() const { return *log_scale_; }

 private:
  Var pooled_prompts(Tape& tape, const Var& states, const Batch& batch) const;
  Var actions_of(Tape& tape, const Var& pooled_states) const;
  void add_action_loss(Tape& tape, const Var& pooled_states, const Batch& batch,
                       const LossTerm& term) const;

  config::OutputHeads settings_;
  const Parameter* classifier_ = nullptr;
  std::optional<Affine> action_;
  const Parameter* media_projection_ = nullptr;
  const Parameter* text_projection_ = nullptr;
  const Parameter* log_scale_ = nullptr;
};

}  // namespace moiety
