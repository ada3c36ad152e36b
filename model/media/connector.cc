#include "model/media/connector.h"

#include <cmath>

#include "model/media/windows.h"
#include "runtime/ops/elementwise.h"
#include "runtime/ops/grouping.h"
#include "runtime/ops/row_mix.h"

namespace moiety {
namespace {

// What one of `cells` averages, of `count` points in a line. Neighbours may share a point.
Range cell_of(int64_t cell, int64_t cells, int64_t count) {
  return {cell * count / cells, divide_up((cell + 1) * count, cells)};
}

// The grid's first point is row `first`.
void add_cells(ops::RowMix& mix, int64_t first, Extent grid, Extent cells) {
  std::vector<Range> lines;
  for (int64_t cell = 0; cell < cells.points(); ++cell) {
    const Range down = cell_of(cell / cells.width, cells.height, grid.height);
    const Range across = cell_of(cell % cells.width, cells.width, grid.width);
    lines.clear();
    for (int64_t y = down.begin; y < down.end; ++y) {
      lines.push_back({first + y * grid.width + across.begin, first + y * grid.width + across.end});
    }
    mix.add_mean(lines);
  }
}

}  // namespace

Connector::Connector(const MediaShape& shape, int64_t first_parameter, const Declarer& declare)
    : shape_(shape) {
  const config::Connector& settings = shape.connector();
  const double epsilon = shape.encoder().norm_epsilon();
  int64_t width = shape.width();
  if (settings.norm()) norm_.emplace(width, epsilon, "norm", declare);
  if (shape.fusion() == config::QUERY) {
    queries_ = &declare.matrix("queries", settings.queries(), width);
    for (int layer = 0; layer < settings.query_layers(); ++layer) {
      query_blocks_.emplace_back(shape, layer, true, declare.within(concat("layers.", layer)));
    }
    query_norm_.emplace(width, epsilon, "query_norm", declare);
  }
  before_projector_ = {first_parameter, declare.count()};
  for (int layer = 0; layer < settings.projector_layers(); ++layer) {
    const Declarer own = declare.within(concat("projector.", layer));
    const bool zero = shape.encoder().zero_last_layer() && layer + 1 == settings.projector_layers();
    projector_.emplace_back(shape.model().width(), width, zero ? own.zeroed() : own);
    width = shape.model().width();
  }
  if (settings.has_scale()) scale_ = &declare.filled("scale", 1, settings.scale());
  all_ = {first_parameter, declare.count()};
}

// It also leaves out the class token, and masked padding.
Features Connector::pooled(Tape& tape, const MediaItems& items, const Features& features) const {
  std::vector<int64_t> sizes;
  for (const MediaItem* item : items) sizes.push_back(shape_.pooled_patches(item->sounding_frames));
  std::vector<Range> rows = laid_out(sizes);
  if (rows.empty() || rows.back().end == features.values.value.rows()) return features;
  const auto extent_of = [&](int64_t points) {
    const int64_t side = std::lround(std::sqrt(points));
    return shape_.is_image() ? Extent{side, side} : Extent{points, 1};
  };
  ops::RowMix mix;
  for (size_t index = 0; index < items.size(); ++index) {
    add_cells(mix, features.items[index].begin + shape_.class_tokens(),
              extent_of(shape_.visible_patches(items[index]->sounding_frames)),
              extent_of(sizes[index]));
  }
  return {ops::mix_rows(tape, features.values, std::move(mix)), std::move(rows)};
}

Features Connector::queried(Tape& tape, const MediaPass& pass, const Features& features) const {
  const int32_t count = shape_.connector().queries();
  const std::vector<Range> rows = laid_out(std::vector<int64_t>(features.items.size(), count));
  EncoderPass inner{{}, {}, {features.values, {}}, pass.observer};
  std::vector<int32_t> ids;
  for (size_t index = 0; index < rows.size(); ++index) {
    inner.spans.push_back({rows[index], rows[index]});
    inner.context.spans.push_back({rows[index], features.items[index]});
    for (int32_t id = 0; id < count; ++id) ids.push_back(id);
  }
  ops::Residual residual{ops::embed(tape, Tensor::from_host(pass.store.device(), ids), *queries_)};
  for (const EncoderBlock& block : query_blocks_) block.forward(tape, inner, residual);
  return {query_norm_->forward(tape, residual), rows};
}

Features Connector::forward(const MediaPass& pass, const MediaItems& items,
                            Features features) const {
  Tape& early = pass.tape_after(before_projector_);
  if (norm_) features.values = norm_->of(early, features.values);
  features = pooled(early, items, features);
  if (queries_ != nullptr) features = queried(early, pass, features);
  Var& x = features.values;
  if (!early.recording()) x = ops::constant(x.value);
  Tape& tape = pass.tape_after(all_);
  for (const Affine& layer : projector_) {
    x = layer.forward(tape,
                      &layer == &projector_.front() ? x : ops::activate(tape, x, kGelu, false));
  }
  if (scale_ != nullptr) x = ops::scale(tape, x, *scale_);
  return features;
}

}  // namespace moiety
