#pragma once

#include "model/batch.h"
#include "model/config/architecture.pb.h"
#include "model/nn/linear.h"

namespace moiety {

// For each of a batch's examples. Each is empty if the model lacks that head.
struct Predictions {
  std::vector<float> logits;   // [examples, classes]
  std::vector<float> actions;  // [examples, actions]
};

// fp32 [pairs, contrastive width], with rows of length 1.
struct PairEmbeddings {
  Var media, text;
};

// The heads that read pooled states, of which a model may have any or none.
class TaskHeads {
 public:
  TaskHeads(const config::Model& model, const Scope& scope);

  // One row for each range of rows, or for each example's prompt.
  Var pooled(Tape& tape, const Var& states, const std::vector<Range>& ranges) const;
  Var pooled_prompts(Tape& tape, const Var& states, const Batch& batch) const;

  const Parameter& classifier() const { return *classifier_; }
  // fp32 [examples, actions].
  Var actions(Tape& tape, const Var& pooled_states) const;
  Predictions predict(const Tensor& states, const Batch& batch) const;

  // Both have a row for each pair.
  PairEmbeddings embed(Tape& tape, const Var& media, const Var& text) const;
  // The logarithm of one over the contrastive temperature.
  const Parameter& log_scale() const { return *log_scale_; }

 private:
  config::OutputHeads::Pooling pooling_;
  const Parameter* classifier_ = nullptr;
  std::optional<Linear> action_, media_projection_, text_projection_;
  const Parameter* log_scale_ = nullptr;
};

}  // namespace moiety
