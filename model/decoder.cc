#include "model/decoder.h"

#include <algorithm>
#include <bit>

#include "runtime/ops/cross_entropy.h"

namespace moiety {

Decoder::Decoder(const config::Model& model, ParameterStore& store, ExpertGroup& group)
    : model_(model), store_(store), group_(group) {
  const Declarer declare(store, static_cast<float>(model.init_deviation()));
  embedding_ = &declare.matrix("embedding", model.vocabulary(), model.width());
  for (int layer = 0; layer < model.layers(); ++layer) {
    blocks_.emplace_back(model, layer, group, declare.within(concat("layers.", layer)));
    declared_.push_back(store.all().size());
  }
  for (size_t index = embedding_->index + 1; index < declared_.front(); ++index) {
    store.all()[index].late = true;
  }
  final_norm_ = &declare.ones("final_norm", model.width());
  head_ = model.tie_embeddings() ? embedding_
                                 : &declare.matrix("head", model.vocabulary(), model.width());
  declared_.push_back(store.all().size());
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

void Decoder::add_strand(Strands& strands, Pass pass, const std::vector<int32_t>& tokens) const {
  store_.request(embedding_->index + 1, declared_.front());
  const Var x = ops::embed(pass.tape, Tensor::from_host(store_.device(), tokens), *embedding_,
                           model_.has_padding_token() ? model_.padding_token() : -1);
  strands.emplace_back(std::move(pass), ops::Residual{x});
}

void Decoder::run_blocks(Strands& strands) const {
  Tape& tape = strands.front().pass.tape;
  const bool recomputes = strands.front().pass.objective != nullptr &&
                          group_.tactics().recompute == Tactics::Recompute::kBlocks;
  const bool hides = group_.communicator().overlaps() && group_.layout().ranks() > 1;
  tape.set_deferring(hides && !group_.alone());
  group_.residency().prefetch_first();
  for (size_t layer = 0; layer < blocks_.size(); ++layer) {
    store_.request(declared_[layer], declared_[layer + 1]);
    recomputes ? blocks_[layer].forward_recomputed(strands) : blocks_[layer].forward(strands);
    if (layer == 0 && hides) tape.hold_earlier_weight_gradients();
  }
  store_.request(declared_.back(), declared_.back());
}

Var Decoder::final_states(Strand& strand) const {
  return ops::add_and_norm(strand.pass.tape, strand.settled(), *final_norm_,
                           static_cast<float>(model_.norm_epsilon()));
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
  const std::vector<Batch> parts =
      objective != nullptr && group_.tactics().halves ? batch.halves() : std::vector{batch};
  Strands strands;
  for (const Batch& part : parts) {
    std::vector<Span> spans;
    for (const Range rows : part.documents()) spans.push_back({rows, rows});
    add_strand(strands, begin_pass(tape, part.lengths, std::move(spans)).on(tape, objective),
               part.tokens);
  }
  run_blocks(strands);
  Var states;
  for (size_t index = 0; index < parts.size(); ++index) {
    states = final_states(strands[index]);
    // The first half's head hides the second's last transfer forward, and its first one backward.
    const int64_t postponed = index + 1 < parts.size() ? states.value.rows() / 2 : 0;
    ops::head_cross_entropy(tape, states, *head_,
                            Tensor::from_host(store_.device(), parts[index].targets), language,
                            postponed);
  }
  return objective == nullptr ? states.value : Tensor();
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
  Strands strands;
  add_strand(strands, std::move(pass), packed);
  run_blocks(strands);
  return logits_after(final_states(strands.front()).value, last_rows);
}

void Decoder::update_selection_bias(std::span<const double> chosen) const {
  const size_t experts = model_.experts().count();
  for (const Block& block : blocks_) {
    if (const MoeLayer* moe = block.moe()) {
      moe->router().update_bias(chosen.first(experts));
      chosen = chosen.subspan(experts);
    }
  }
}

}  // namespace moiety
