#include "model/decoder.h"

#include <algorithm>
#include <bit>

#include "runtime/ops/cross_entropy.h"

namespace moiety {

Decoder::Decoder(const config::Model& model, ParameterStore& store, const ExpertGroup& group)
    : model_(model), store_(store) {
  const Declarer declare(store, static_cast<float>(model.init_deviation()));
  embedding_ = &declare.matrix("embedding", model.vocabulary(), model.width());
  int moe_layers = 0;
  for (int layer = 0; layer < model.layers(); ++layer) {
    const Declarer block = declare.within(concat("layers.", layer));
    const auto feed_forward = [&]() -> std::variant<FeedForward, MoeLayer> {
      if (is_moe_layer(model, layer)) return MoeLayer(model, moe_layers++, group, block);
      return FeedForward(model.width(), model.dense().width(), block.within("dense"));
    };
    blocks_.push_back({block.ones("attention_norm", model.width()),
                       SelfAttention(model, layer, block.within("attention")),
                       block.ones("feed_forward_norm", model.width()), feed_forward()});
  }
  final_norm_ = &declare.ones("final_norm", model.width());
  head_ = model.tie_embeddings() ? embedding_
                                 : &declare.matrix("head", model.vocabulary(), model.width());
}

Pass Decoder::begin_pass(Tape& tape, const std::vector<int64_t>& lengths, std::vector<Span> spans) {
  std::vector<int32_t> positions;
  int64_t longest = 1;
  for (const Span& span : spans) {
    longest = larger(longest, span.keys.size());
    for (int64_t i = span.keys.size() - span.queries.size(); i < span.keys.size(); ++i) {
      positions.push_back(static_cast<int32_t>(i));
    }
  }
  Device& device = store_.device();
  if (angles_.rows() < longest) {
    angles_ = ops::rotary_angles(device, static_cast<int64_t>(std::bit_ceil<uint64_t>(longest)),
                                 model_.attention().head_size(), model_.attention().rope_theta());
  }
  return {tape, ops::Sequences(device, lengths), std::move(spans),
          Tensor::from_host(device, positions), angles_};
}

Var Decoder::final_states(const Pass& pass, const std::vector<int32_t>& tokens) const {
  Tape& tape = pass.tape;
  const auto epsilon = static_cast<float>(model_.norm_epsilon());
  ops::Residual residual{ops::embed(tape, Tensor::from_host(store_.device(), tokens), *embedding_,
                                    model_.has_padding_token() ? model_.padding_token() : -1)};
  for (const Block& block : blocks_) {
    Var x = ops::add_and_norm(tape, residual, block.attention_norm, epsilon);
    residual.branch = block.attention.forward(pass, x);
    x = ops::add_and_norm(tape, residual, block.feed_forward_norm, epsilon);
    const auto* moe = std::get_if<MoeLayer>(&block.feed_forward);
    residual.branch = moe != nullptr ? moe->forward(pass, x)
                                     : std::get<FeedForward>(block.feed_forward).forward(tape, x);
  }
  return ops::add_and_norm(tape, residual, *final_norm_, epsilon);
}

Tensor Decoder::logits_after(const Tensor& states, const std::vector<int32_t>& rows) const {
  Device& device = store_.device();
  const Tensor taken = ops::take_rows(states, Tensor::from_host(device, rows));
  Tensor logits(device, DType::kF32, {taken.rows(), model_.vocabulary()});
  device.compute().gemm(ops::map_of(*head_).apply(taken.rows(), taken.matrix(), logits.matrix()));
  return logits;
}

Tensor Decoder::add_losses(Tape& tape, const Batch& batch, const LossTerm& language,
                           const RouterObjective* objective) {
  std::vector<Span> spans;
  for (const Range rows : batch.documents()) spans.push_back({rows, rows});
  Pass pass = begin_pass(tape, batch.lengths, std::move(spans));
  pass.objective = objective;
  const Var states = final_states(pass, batch.tokens);
  ops::head_cross_entropy(tape, states, *head_, Tensor::from_host(store_.device(), batch.targets),
                          language);
  return states.value;
}

std::vector<int32_t> Decoder::likeliest_tokens(const Tensor& states,
                                               std::span<const int32_t> rows) const {
  constexpr size_t kRowsAtOnce = 128;
  const int64_t width = model_.vocabulary();
  std::vector<int32_t> tokens;
  while (tokens.size() < rows.size()) {
    const auto some =
        rows.subspan(tokens.size(), std::min(kRowsAtOnce, rows.size() - tokens.size()));
    const auto logits = logits_after(states, {some.begin(), some.end()}).to_host<float>();
    for (auto row = logits.begin(); row != logits.end(); row += width) {
      tokens.push_back(static_cast<int32_t>(std::max_element(row, row + width) - row));
    }
  }
  return tokens;
}

KvCache Decoder::make_cache(int64_t sequences, int64_t capacity) const {
  KvCache cache{{}, capacity, std::vector<int64_t>(sequences)};
  for (int layer = 0; layer < model_.layers(); ++layer) {
    cache.layers.emplace_back(store_.device(), store_.precision(),
                              Shape{sequences * capacity, 2 * heads_of(model_).key_width()});
  }
  return cache;
}

Tensor Decoder::next_logits(const std::vector<std::vector<int32_t>>& tokens, KvCache& cache) {
  std::vector<int32_t> packed;
  std::vector<int32_t> last_rows;
  std::vector<int64_t> lengths;
  std::vector<Span> spans;
  for (int64_t sequence = 0; sequence < std::ssize(tokens); ++sequence) {
    const std::vector<int32_t>& fed = tokens[sequence];
    if (fed.empty()) continue;
    int64_t& length = cache.lengths.at(sequence);
    length += std::ssize(fed);
    require(length <= cache.capacity, "generation: the cache is full");
    spans.push_back({{std::ssize(packed), std::ssize(packed) + std::ssize(fed)},
                     {sequence * cache.capacity, sequence * cache.capacity + length}});
    lengths.push_back(std::ssize(fed));
    packed.insert(packed.end(), fed.begin(), fed.end());
    last_rows.push_back(static_cast<int32_t>(packed.size() - 1));
  }
  Tape tape(false);
  Pass pass = begin_pass(tape, lengths, std::move(spans));
  pass.cache = &cache;
  return logits_after(final_states(pass, packed).value, last_rows);
}

void Decoder::update_selection_bias(std::span<const double> chosen) const {
  const size_t experts = model_.experts().count();
  for (const Block& block : blocks_) {
    if (const auto* moe = std::get_if<MoeLayer>(&block.feed_forward)) {
      moe->router().update_bias(chosen.first(experts));
      chosen = chosen.subspan(experts);
    }
  }
}

}  // namespace moiety
