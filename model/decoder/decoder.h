#pragma once

#include "model/decoder/embedding.h"
#include "model/decoder/head.h"
#include "model/decoder/lora.h"
#include "model/decoder/mtp.h"
#include "parallel/schedule/schedule.h"

namespace moiety {

// The whole model: the one description of its parameters, its computation and its cost.
class Decoder {
 public:
  using ReadStates = std::function<void(const Pass&, const Var& states)>;
  using ReadAhead = std::function<void(const Pass&, const Var& states, int depth)>;

  // Declares its parameters in `store`, which needs no device. The architecture is resolved.
  Decoder(config::Model model, ParameterStore& store, const config::Lora& lora = {});
  Decoder(const Decoder&) = delete;
  Decoder& operator=(const Decoder&) = delete;

  // `read` gets the final states of each of the schedule's passes.
  void forward(Schedule<Pass>& schedule, const ReadStates& read) const;
  // In training, this follows, with the states of each layer of multi-token prediction.
  void predict_ahead(Schedule<Pass>& schedule, const ReadAhead& read) const;
  // Of a pass through these units. Multi-token prediction counts with the head.
  Cost cost(const Workload& work, Range units = {0, INT_MAX}) const {
    return costs_so_far(work, units).back();
  }
  // The same before the first block, after each, and at the end.
  std::vector<Cost> costs_so_far(Workload work, Range units) const;

  // `chosen` is a step's global load, [MoE layers, experts].
  void update_selection_bias(std::span<const double> chosen) const;

  const config::Model& settings() const { return model_; }
  const Embedding& embedding() const { return embedding_; }
  const Head& head() const { return head_; }
  Head& head() { return head_; }

 private:
  config::Model model_;
  Scope scope_;
  Embedding embedding_;
  std::deque<Block> blocks_;
  Head head_;
  std::deque<MtpLayer> mtp_;
};

// A model with no device, to ask about its parameters and costs.
struct ModelOutline {
  explicit ModelOutline(const config::Model& model, const config::Lora& lora = {})
      : decoder(model, parameters, lora) {}
  // As a rank of this stage holds it.
  ModelOutline(const config::Model& model, const config::Lora& lora, const Axes& axes, int stage)
      : ModelOutline(model, lora) {
    assign_to_stage(parameters, axes, stage);
  }

  // Of the weights, as PyTorch counts them: tied embeddings once, and no selection bias. The
  // first two are for a model without LoRA, whose base counts as not trained.
  int64_t total_size() const;
  int64_t active_size() const;  // for one token: the total less the experts that it does not choose
  int64_t replicated_size() const;  // of those that are trained
  int64_t untrained_size() const;
  int64_t expert_size() const;  // of one expert in every layer

  ParameterStore parameters;
  Decoder decoder;
};

}  // namespace moiety
