#include "model/decoder/decoder.h"

#include <algorithm>
#include <bit>

#include "runtime/ops/cross_entropy.h"
#include "runtime/ops/grouping.h"
#include "runtime/ops/row_mix.h"

namespace moiety {
namespace {

Declarer declarer_for(const config::Model& model, ParameterStore& store) {
  return {store, static_cast<float>(model.init_deviation())};
}

void move_to(Tape& tape, Strands& strands) {
  Strands moved;
  for (Strand& strand : strands) {
    moved.emplace_back(strand.pass.on(tape, strand.pass.objective), strand.settled());
  }
  strands.swap(moved);
}

void show_stream(const std::string& site, Strands& strands) {
  for (Strand& strand : strands) {
    const Pass& pass = strand.pass;
    pass.observer->activations(site, total_of(pass.tape, strand.settled()).value, pass.modalities);
  }
}

void show_gates(Observer& observer, const ParameterStore& store) {
  for (const Parameter& parameter : store.all()) {
    for (const char* ending : {".cross_attention.gate", ".scale", ".beta", ".mixture"}) {
      if (parameter.name.ends_with(ending)) observer.gate(parameter);
    }
  }
}

}  // namespace

Decoder::Decoder(const config::Model& model, ParameterStore& store, ExpertGroup& group,
                 uint64_t seed)
    : model_(model),
      store_(store),
      group_(group),
      seed_(seed),
      inputs_(model_, &store, declarer_for(model, store)) {
  const Declarer declare = declarer_for(model, store);
  declared_.push_back(declare.count());
  for (int layer = 0; layer < model.layers(); ++layer) {
    blocks_.emplace_back(model, layer, group, declare.within(concat("layers.", layer)));
    declared_.push_back(declare.count());
  }
  for (auto index = static_cast<int64_t>(inputs_.embedding().index) + 1; index < declared_[1];
       ++index) {
    store.all()[index].late = true;
  }
  final_norm_.emplace(model, "final_norm", declare);
  if (model.heads().language()) {
    head_ = model.tie_embeddings() ? &inputs_.embedding()
                                   : &declare.matrix("head", model.vocabulary(), model.width());
  }
  heads_.emplace(model, declare.within("heads"));
  declared_.push_back(declare.count());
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
    angles_ = ops::rope_table(
        device, static_cast<int64_t>(std::bit_ceil<uint64_t>(longest)),
        ops::rope_frequencies(model_.attention().head_size(), model_.attention().rope_theta()));
  }
  return {tape, ops::Sequences(device, lengths), std::move(spans),
          Tensor::from_host(device, positions), angles_};
}

bool Decoder::recomputes(const Pass& pass) const {
  return pass.objective != nullptr &&
         group_.options().recompute == ExecutionOptions::Recompute::kBlocks;
}

void Decoder::add_strand(Strands& strands, Pass pass, const Batch& batch,
                         const std::vector<Range>& documents) const {
  store_.request(declared_[0], declared_[1]);
  const Var x = inputs_.forward(pass, batch, documents,
                                pass.objective != nullptr ? std::optional(seed_) : std::nullopt,
                                recomputes(pass));
  strands.emplace_back(std::move(pass), ops::Residual{x});
}

Strands Decoder::through_blocks(Tape& tape, const std::vector<Batch>& parts,
                                const Objective& objective) {
  Strands strands;
  for (const Batch& part : parts) {
    const std::vector<Range> documents = part.documents();
    std::vector<Span> spans;
    for (const Range rows : documents) spans.push_back({rows, rows});
    Pass pass = begin_pass(store_.any_learns({0, declared_[0]}) ? tape : idle_, part.lengths,
                           std::move(spans));
    pass.objective = objective.routers;
    pass.observer = objective.observer;
    add_strand(strands, std::move(pass), part, documents);
  }
  run_blocks(tape, strands);
  return strands;
}

// The strands stay off the tape until they meet a parameter that learns.
void Decoder::run_blocks(Tape& tape, Strands& strands) const {
  const auto is_idle = [&] { return &strands.front().pass.tape != &tape; };
  const bool observed = strands.front().pass.observer != nullptr;
  const bool hides = group_.communicator().overlaps() && group_.layout().ranks() > 1;
  // Holding the weight gradients of a whole encoder would double its memory.
  const bool holds = hides && !takes_media(model_) && model_.heads().contrastive_width() == 0;
  tape.set_deferring(hides && !group_.alone());
  group_.offload().prefetch_first();
  if (observed) show_stream("embedding", strands);
  for (size_t layer = 0; layer < blocks_.size(); ++layer) {
    store_.request(declared_[layer + 1], declared_[layer + 2]);
    if (is_idle() && store_.any_learns({0, declared_[layer + 1]})) move_to(tape, strands);
    recomputes(strands.front().pass) ? blocks_[layer].forward_recomputed(strands)
                                     : blocks_[layer].forward(strands);
    if (layer == 0 && holds) tape.hold_earlier_weight_gradients();
    if (observed) show_stream(concat("layers.", layer), strands);
  }
  store_.request(declared_.back(), declared_.back());
  if (is_idle()) move_to(tape, strands);
}

Var Decoder::final_states(Strand& strand) const {
  return final_norm_->forward(strand.pass.tape, strand.settled(), strand.pass.kinds);
}

Tensor Decoder::logits_after(const Tensor& states, const std::vector<int32_t>& rows) const {
  if (head_ == nullptr) refuse("the model predicts no tokens: model.heads.language is false");
  return ops::fp32_outputs(ops::take_rows(states, Tensor::from_host(store_.device(), rows)),
                           *head_);
}

void Decoder::add_language_loss(Tape& tape, Var states, const Batch& batch, const LossTerm& term,
                                bool hides_transfer) const {
  std::vector<int32_t> targets = batch.targets;
  std::vector<float> weights = batch.weights;
  if (takes_media(model_)) {  // then most rows have no target, and need no logits
    ops::RowMix scored;
    targets.clear();
    weights.clear();
    for (int64_t row = 0; row < std::ssize(batch.targets); ++row) {
      if (batch.targets[row] == kernels::kNone) continue;
      scored.add_copies({row, row + 1});
      targets.push_back(batch.targets[row]);
      if (!batch.weights.empty()) weights.push_back(batch.weights[row]);
    }
    states = ops::mix_rows(tape, states, std::move(scored));
  }
  Device& device = store_.device();
  ops::head_cross_entropy(tape, states, *head_, Tensor::from_host(device, targets), term,
                          hides_transfer ? states.value.rows() / 2 : 0,
                          weights.empty() ? Tensor() : Tensor::from_host(device, weights));
}

Tensor Decoder::add_losses(Tape& tape, const Batch& batch, const Objective& objective) {
  const bool trains = objective.routers != nullptr;
  const std::vector<Batch> parts =
      trains && group_.options().halves ? batch.halves() : std::vector{batch};
  Strands strands = through_blocks(tape, parts, objective);
  if (objective.observer != nullptr) show_gates(*objective.observer, store_);
  Var states;
  for (size_t index = 0; index < parts.size(); ++index) {
    states = final_states(strands[index]);
    heads_->add_losses(tape, states, parts[index], objective);
    if (head_ == nullptr || !objective.language.total.defined()) continue;
    // The first half's head hides the second's last transfer forward, and its first one backward.
    add_language_loss(tape, states, parts[index], objective.language, index + 1 < parts.size());
  }
  return trains ? Tensor() : states.value;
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

Tensor Decoder::encoder_features(const MediaItem& item) const {
  Tape tape(false);
  return inputs_.tower(item.modality).encode({tape, store_}, {&item}).values.value;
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
