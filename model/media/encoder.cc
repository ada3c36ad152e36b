#include "model/media/encoder.h"

#include <utility>

#include "runtime/base/random.h"
#include "runtime/ops/elementwise.h"
#include "runtime/ops/grouping.h"
#include "runtime/ops/row_mix.h"
#include "runtime/ops/rows.h"

namespace moiety {

Encoder::Encoder(const MediaShape& shape, const Declarer& declare)
    : shape_(shape),
      site_(declare.part_name()),
      first_parameter_(declare.count()),
      stem_(shape, declare.within("stem")) {
  const double epsilon = shape.encoder().norm_epsilon();
  if (shape.class_tokens() > 0) class_token_ = &declare.matrix("class_token", 1, shape.width());
  const int64_t most = shape.class_tokens() + shape.patches(shape.model().audio().max_frames());
  positions_ = &declare.matrix("positions", most, shape.width());
  // CLIP norms its input, and of its output only what it pools.
  const bool is_clip = shape.encoder().family() == "clip";
  if (is_clip) input_norm_.emplace(shape.width(), epsilon, "input_norm", declare);
  declared_.push_back(declare.count());
  for (int layer = 0; layer < shape.encoder().layers(); ++layer) {
    blocks_.emplace_back(shape, layer, false, declare.within(concat("layers.", layer)));
    declared_.push_back(declare.count());
  }
  if (!is_clip) final_norm_.emplace(shape.width(), epsilon, "final_norm", declare);
  declared_.push_back(declare.count());
}

Features Encoder::embedded(Tape& tape, const ParameterStore& store, const MediaItems& items) const {
  auto [x, rows] = stem_.forward(tape, store, items);
  const auto look_up = [&](const std::vector<int32_t>& ids, const Parameter& table) {
    return ops::embed(tape, Tensor::from_host(store.device(), ids), table);
  };
  if (class_token_ != nullptr) {
    ops::RowMix mix;
    for (Range& item : rows) {
      mix.add_copies({x.value.rows(), x.value.rows() + 1});
      mix.add_copies(item);
      item = {mix.rows() - item.size() - 1, mix.rows()};
    }
    x = ops::mix_rows(tape, ops::join_rows(tape, {x, look_up({0}, *class_token_)}), std::move(mix));
  }
  std::vector<int32_t> places;
  for (const Range item : rows) {
    for (int32_t place = 0; place < item.size(); ++place) places.push_back(place);
  }
  x = ops::add(tape, x, look_up(places, *positions_));
  return {input_norm_ ? input_norm_->of(tape, x) : x, rows};
}

EncoderPass Encoder::begin_pass(const MediaPass& pass, const MediaItems& items,
                                const std::vector<Range>& rows) const {
  EncoderPass inner;
  for (const Range item : rows) inner.spans.push_back({item, item});
  if (pass.row_keys.empty() || shape_.encoder().dropout() == 0) return inner;
  std::vector<uint64_t> keys;
  for (size_t index = 0; index < items.size(); ++index) {
    // The complement sets these keys apart from what the decoder draws for that row.
    const uint64_t key = ~pass.row_keys[items[index]->rows.begin];
    for (int64_t row = 0; row < rows[index].size(); ++row) keys.push_back(random_bits(key, row));
  }
  inner.dropout_keys = ops::dropout_keys(pass.store.device(), keys);
  return inner;
}

Features Encoder::forward(const MediaPass& pass, const MediaItems& items) const {
  const auto tape_of = [&](size_t stage) -> Tape& {
    return pass.tape_after({first_parameter_, declared_[stage]});
  };
  Features features = embedded(tape_of(0), pass.store, items);
  const EncoderPass inner = begin_pass(pass, items, features.items);
  ops::Residual residual{std::exchange(features.values, {})};
  for (size_t layer = 0; layer < blocks_.size(); ++layer) {
    Tape& tape = tape_of(layer + 1);
    pass.recomputes ? blocks_[layer].forward_recomputed(tape, inner, residual)
                    : blocks_[layer].forward(tape, inner, residual);
  }
  Tape& tape = tape_of(blocks_.size() + 1);
  features.values = final_norm_ ? final_norm_->forward(tape, residual) : total_of(tape, residual);
  if (pass.observer != nullptr && !items.empty()) {
    const std::vector<int32_t> modalities(features.values.value.rows(),
                                          static_cast<int32_t>(shape_.modality()));
    pass.observer->activations(site_, features.values.value,
                               Tensor::from_host(pass.store.device(), modalities));
  }
  return features;
}

}  // namespace moiety
