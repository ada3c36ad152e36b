#include "model/media/encoder.h"

#include "parallel/schedule/schedule.h"
#include "runtime/base/random.h"
#include "runtime/ops/row_mix.h"
#include "runtime/ops/rows.h"

namespace moiety {
namespace {

Tensor item_dropout_keys(const Pass& pass, uint64_t seed, const MediaItems& items,
                         const std::vector<Range>& rows) {
  const std::vector<uint64_t> of_rows = pass.batch->row_keys(seed);
  std::vector<uint64_t> keys;
  for (size_t index = 0; index < items.size(); ++index) {
    // The complement sets these keys apart from what the decoder draws for that row.
    const uint64_t key = ~of_rows[items[index]->rows.begin];
    for (int64_t row = 0; row < rows[index].size(); ++row) keys.push_back(random_bits(key, row));
  }
  return ops::dropout_keys(pass.device(), keys);
}

}  // namespace

Encoder::Encoder(const MediaShape& shape, const Scope& scope)
    : shape_(shape), site_(scope.name()), stem_(shape, scope.within("stem")) {
  const NormSpec norm{shape.width(), shape.encoder().norm_epsilon()};
  if (shape.class_tokens() > 0) class_token_ = &scope.matrix("class_token", 1, shape.width());
  positions_ = &scope.matrix("positions", shape.class_tokens() + shape.patches(shape.most_frames()),
                             shape.width());
  if (shape.encoder().family() == "clip") input_norm_.emplace(norm, "input_norm", scope);
  for (int layer = 0; layer < shape.encoder().layers(); ++layer) {
    blocks_.emplace_back(encoder_block(shape), layer, scope.within(concat("layers.", layer)));
  }
  if (shape.has_final_norm()) final_norm_.emplace(norm, "final_norm", scope);
}

// Only a trainer gives weights room for their gradients.
bool Encoder::learns() const {
  return std::ranges::any_of(positions_->store->all(),
                             [prefix = site_ + "."](const Parameter& each) {
                               return each.unit == 0 && each.requires_grad() &&
                                      each.working.grad.defined() && each.name.starts_with(prefix);
                             });
}

Features Encoder::embedded(Tape& tape, const Pass& pass, const MediaItems& items) const {
  auto [x, rows] = stem_.forward(tape, *pass.store, items);
  const auto look_up = [&](const std::vector<int32_t>& ids, const Parameter& table) {
    return ops::embed(tape, Tensor::from_host(pass.device(), ids), table);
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
  return {input_norm_ ? input_norm_->forward(tape, pass, x) : x, rows};
}

Features Encoder::forward(Tape& tape, const Pass& pass, const MediaItems& items) const {
  Features features = embedded(tape, pass, items);
  Pass inner = pass_over_items(pass, features.items);
  if (pass.dropout_seed && shape_.encoder().dropout() > 0)
    inner.dropout_keys = item_dropout_keys(pass, *pass.dropout_seed, items, features.items);

  Schedule<Pass> schedule(tape, pass.experts, inner, std::exchange(features.values, {}));
  for (const Block& block : blocks_) schedule.run(block);
  ResidualStream& hidden = schedule.stream();
  features.values =
      final_norm_ ? final_norm_->forward(tape, pass, hidden.read()) : hidden.total(tape);

  pass.hooks->on_encoded(site_, features.values.value, shape_.modality());
  return features;
}

Cost Encoder::cost(const Workload& work) const {
  const Workload own = work_on_items(work, shape_, "encoder", positions_->shape[0]);
  // The norms outside the blocks, and the sum with the positions.
  const double rows = 3 * own.tokens() * own.bytes(shape_.width());
  Cost cost = stem_.cost(own).then({.saved = own.if_backward(rows)}).then(cost_of(blocks_, own));
  cost.scratch += rows;  // the residual stream and its gradient
  return cost;
}

}  // namespace moiety
