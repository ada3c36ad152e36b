// The losses. A new one is a file in this folder, and a line in `make_losses`.
#pragma once

#include <span>

#include "launcher/job/local_model.h"
#include "runtime/ops/cross_entropy.h"

namespace moiety {

// One term of the objective.
struct Term {
  std::string key;  // in metrics.jsonl
  double weight;
  // For a head's loss, its name under `loss.tasks`. Only those adapt their weights, or count as
  // targets.
  const char* task = nullptr;
  double smoothing = 0;      // of a cross-entropy's labels
  bool per_document = true;  // whether each document has a loss of its own
};

// A mean that validation logs, as "validation_" and its name.
struct Figure {
  std::string name;
  double sum = 0, count = 0;

  void add(double value, double times = 1) {
    sum += value;
    count += times;
  }
};

// The end of a forward pass in training.
struct Output {
  Tape& tape;
  const Pass& pass;
  const Head& head;
  const Var& states;
  mutable Var pooled_prompts = {};

  // [examples, width], computed once for all heads.
  const Var& pooled() const {
    if (!pooled_prompts.defined())
      pooled_prompts = head.tasks().pooled_prompts(tape, states, *pass.batch);
    return pooled_prompts;
  }
};

// One step's, or one validation's, use of a loss. It may have several terms that one op computes.
// All ranks make each call together.
class Loss : public ForwardHooks {
 public:
  explicit Loss(std::vector<Term> declared) : terms(std::move(declared)) {}

  // A batch's share of what the loss is a mean over.
  virtual double count(const Batch& batch) const = 0;
  // Whether a step has the term, given its weight in that step and the whole step's count.
  virtual bool is_computed(size_t /*term*/, double /*weight*/, double whole_count) const {
    return whole_count > 0;
  }

  // The rest of training is skipped unless some term is computed. This may run passes of its own.
  virtual void begin_step(const LocalModel& /*model*/, const std::vector<Batch>& /*micro_batches*/,
                          double /*tokens*/) {}
  // Before each micro-batch's last chunk. So may this, among the ranks that have the head.
  virtual void before_forward(const LocalModel& /*model*/, const Batch& /*batch*/) {}
  // Under context parallelism, `add` gets the rank's part of the rows, or if this says so, its part
  // of the sequences.
  virtual bool reads_whole_sequences() const { return false; }
  virtual void add(const Output& /*output*/) {}
  // The same, after each layer of multi-token prediction.
  virtual void add_ahead(const Output& /*output*/, int /*depth*/) {}
  // After each chunk's forward pass.
  virtual void after_forward() {}

  // Those of validation. Each call adds this rank's share.
  virtual std::vector<Figure> figures() const { return {}; }
  // It may run passes of its own.
  virtual void before_validating(const LocalModel& /*model*/, const Batch& /*batch*/) {}
  // Only the ranks that have the head call this, with their own sequences.
  virtual void validate(const LocalModel& /*model*/, const Batch& /*batch*/,
                        const Tensor& /*states*/, std::span<Figure> /*figures*/) {}
  // After all batches of a source.
  virtual void finish_validation(const LocalModel& /*model*/, std::span<Figure> /*figures*/) {}

  std::vector<Term> terms;
  std::vector<LossTerm> totals;  // where each adds up in this step
};

using Losses = std::vector<std::unique_ptr<Loss>>;

// Adds the cross-entropy of the targets in the batch's `rows`. If it `hides_all_to_all`, half of
// the work is left to backward. A teacher has inputs for all of those rows.
void add_cross_entropy(const LossTerm& term, Tape& tape, const Head& head, const Batch& batch,
                       Range rows, Var states, bool hides_all_to_all,
                       ops::Distillation teacher = {});

// Each is null if the model lacks what it reads.
std::unique_ptr<Loss> language_loss(const config::Run& run);
std::unique_ptr<Loss> dpo_loss(const config::Run& run);
std::unique_ptr<Loss> mtp_loss(const config::Run& run);
std::unique_ptr<Loss> router_loss(const config::Run& run);
std::unique_ptr<Loss> indexer_loss(const config::Run& run);
std::unique_ptr<Loss> classifier_loss(const config::Run& run);
std::unique_ptr<Loss> action_loss(const config::Run& run);
std::unique_ptr<Loss> contrastive_loss(const config::Run& run);

inline Losses make_losses(const config::Run& run) {
  Losses losses;
  for (const auto make : {language_loss, dpo_loss, mtp_loss, router_loss, indexer_loss,
                          classifier_loss, action_loss, contrastive_loss}) {
    if (auto loss = make(run)) losses.push_back(std::move(loss));
  }
  return losses;
}

}  // namespace moiety
