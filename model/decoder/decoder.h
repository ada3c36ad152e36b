#pragma once

#include "model/blocks/block.h"
#include "model/decoder/embedding.h"
#include "model/decoder/task_heads.h"

namespace moiety {

// What is fed to one sequence in generation. An item's rows are places in these tokens.
struct Prompt {
  std::vector<int32_t> tokens;
  std::vector<MediaItem> media = {};
};

// The whole model. Every rank of a set makes the same calls, with an empty batch if need be.
class Decoder {
 public:
  // Declares its parameters in `store`. The architecture must be resolved. `seed` keys dropout.
  Decoder(const config::Model& model, ParameterStore& store, ExpertGroup& group, uint64_t seed);
  Decoder(const Decoder&) = delete;
  Decoder& operator=(const Decoder&) = delete;

  // Adds the batch's losses to the objective. Outside training, which is without the routers'
  // terms, it returns the states that the heads read.
  Tensor add_losses(Tape& tape, const Batch& batch, const Objective& objective);
  // The token with the highest logit after each of these rows of the states.
  std::vector<int32_t> likeliest_tokens(const Tensor& states, std::span<const int32_t> rows) const;
  Predictions predict(const Tensor& states, const Batch& batch) const {
    return heads_->predict(states, batch);
  }

  // The examples that have both media and an answer, by their index.
  static std::vector<int64_t> pairs_in(const Batch& batch);
  // Of those. Each answer passes the blocks alone, since it would otherwise see its media. Nothing
  // is dropped out, so a second call gives the same bits.
  Embeddings embed_pairs(Tape& tape, const Batch& batch);
  // The logarithm of one over the temperature. The caller adds to its gradient before backward.
  const Parameter& contrastive_scale() const { return heads_->contrastive_scale(); }

  // What the encoder makes of one item, before its connector. This rank may call it alone.
  Tensor encoder_features(const MediaItem& item) const;

  KvCache make_cache(int64_t sequences, int64_t capacity) const;
  // Feeds new tokens to each sequence of the cache; some may get none. Returns the fp32 logits
  // after the last token of each that got any.
  Tensor next_logits(const std::vector<Prompt>& fed, KvCache& cache);
  Tensor next_logits(const std::vector<std::vector<int32_t>>& tokens, KvCache& cache);

  // `chosen` is a step's global load, [MoE layers, experts].
  void update_selection_bias(std::span<const double> chosen) const;

 private:
  Pass begin_pass(Tape& tape, const std::vector<int64_t>& lengths, std::vector<Span> spans);
  bool recomputes(const Pass& pass) const;
  void add_strand(Strands& strands, Pass pass, const Batch& batch,
                  const std::vector<Range>& documents) const;
  Strands through_blocks(Tape& tape, const std::vector<Batch>& parts, const Objective& objective);
  void run_blocks(Tape& tape, Strands& strands) const;
  Var final_states(Strand& strand) const;
  void add_language_loss(Tape& tape, Var states, const Batch& batch, const LossTerm& term,
                         bool hides_transfer) const;
  Tensor logits_after(const Tensor& states, const std::vector<int32_t>& rows) const;

  config::Model model_;
  ParameterStore& store_;
  ExpertGroup& group_;
  uint64_t seed_;
  Inputs inputs_;
  // Parameters up to the end of the inputs, then to the end of each block, and then all.
  std::vector<int64_t> declared_;
  std::deque<Block> blocks_;
  std::optional<Norm> final_norm_;
  const Parameter* head_ = nullptr;  // null if the model predicts no tokens
  std::optional<TaskHeads> heads_;
  Tensor angles_;
  Tape idle_{false};  // for the first layers, as long as all of them are frozen
};

}  // namespace moiety
