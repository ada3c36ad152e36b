#pragma once

#include "model/batch.h"
#include "model/block.h"

namespace moiety {

// The language model. Every rank of a set makes the same calls, with an empty batch if need be.
class Decoder {
 public:
  // Declares its parameters in `store`. The architecture must be resolved.
  Decoder(const config::Model& model, ParameterStore& store, ExpertGroup& group);

  // Adds the batch's cross-entropy to `language`, and the routers' terms to `objective` if given.
  // Without an objective, it returns the states that the output head read.
  Tensor add_losses(Tape& tape, const Batch& batch, const LossTerm& language,
                    const RouterObjective* objective);
  // The token with the highest logit after each of these rows of the states.
  std::vector<int32_t> likeliest_tokens(const Tensor& states, std::span<const int32_t> rows) const;

  KvCache make_cache(int64_t sequences, int64_t capacity) const;
  // Feeds new tokens to each sequence of the cache; some may get none. Returns the fp32 logits
  // after the last token of each that got any.
  Tensor next_logits(const std::vector<std::vector<int32_t>>& tokens, KvCache& cache);

  // `chosen` is a step's global load, [MoE layers, experts].
  void update_selection_bias(std::span<const double> chosen) const;

 private:
  Pass begin_pass(Tape& tape, const std::vector<int64_t>& lengths, std::vector<Span> spans);
  void add_strand(Strands& strands, Pass pass, const std::vector<int32_t>& tokens) const;
  void run_blocks(Strands& strands) const;
  Var final_states(Strand& strand) const;
  Tensor logits_after(const Tensor& states, const std::vector<int32_t>& rows) const;

  config::Model model_;
  ParameterStore& store_;
  ExpertGroup& group_;
  const Parameter* embedding_ = nullptr;
  std::deque<Block> blocks_;
  std::vector<size_t> declared_;  // parameters up to the end of each block, and then all
  const Parameter* final_norm_ = nullptr;
  const Parameter* head_ = nullptr;
  Tensor angles_;
};

}  // namespace moiety
