#pragma once

#include <deque>
#include <variant>

#include "model/attention.h"
#include "model/batch.h"
#include "model/moe_layer.h"
#include "runtime/ops/norm.h"

namespace moiety {

// The language model. Every rank of a set makes the same calls, with an empty batch if need be.
class Decoder {
 public:
  // Declares its parameters in `store`. The architecture must be resolved.
  Decoder(const config::Model& model, ParameterStore& store, const ExpertGroup& group);

  // Adds the batch's cross-entropy to `language`, and the routers' terms to `objective` if given.
  // Returns the states that the output head read.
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
  struct Block {
    const Parameter& attention_norm;
    SelfAttention attention;
    const Parameter& feed_forward_norm;
    std::variant<FeedForward, MoeLayer> feed_forward;
  };

  Pass begin_pass(Tape& tape, const std::vector<int64_t>& lengths, std::vector<Span> spans);
  Var final_states(const Pass& pass, const std::vector<int32_t>& tokens) const;
  Tensor logits_after(const Tensor& states, const std::vector<int32_t>& rows) const;

  config::Model model_;
  ParameterStore& store_;
  const Parameter* embedding_ = nullptr;
  std::deque<Block> blocks_;
  const Parameter* final_norm_ = nullptr;
  const Parameter* head_ = nullptr;
  Tensor angles_;
};

}  // namespace moiety
