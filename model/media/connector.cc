#include "model/media/connector.h"

#include <cmath>

#include "model/media/windows.h"
#include "parallel/schedule/schedule.h"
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

Connector::Connector(const MediaShape& shape, const Scope& scope) : shape_(shape) {
  const config::Connector& settings = shape.connector();
  const NormSpec norm{shape.width(), shape.encoder().norm_epsilon()};
  if (settings.norm()) norm_.emplace(norm, "norm", scope);
  if (shape.fusion() == config::QUERY) {
    queries_ = &scope.matrix("queries", settings.queries(), shape.width());
    for (int layer = 0; layer < settings.query_layers(); ++layer) {
      const Scope own = scope.within(concat("layers.", layer));
      query_blocks_.emplace_back(encoder_block(shape), layer, own)
          .insert(1, query_cross_attention(shape), own);
    }
    query_norm_.emplace(norm, "query_norm", scope);
  }
  const int64_t width = shape.model().width();
  for (int layer = 0; layer < settings.projector_layers(); ++layer) {
    const bool zero = shape.encoder().zero_last_layer() && layer + 1 == settings.projector_layers();
    projector_.emplace_back(zero ? scope.zeroed() : scope, concat("projector.", layer), width,
                            layer == 0 ? shape.width() : width, Bias::kNested);
  }
  if (settings.has_scale()) scale_ = &scope.filled("scale", 1, settings.scale());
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

Features Connector::queried(Tape& tape, const Pass& pass, const Features& features) const {
  const int32_t count = shape_.connector().queries();
  const std::vector<Range> rows = laid_out(std::vector<int64_t>(features.items.size(), count));
  Pass inner = pass_over_items(pass, rows);
  inner.context.features = features.values;
  std::vector<int32_t> ids;
  for (size_t index = 0; index < rows.size(); ++index) {
    inner.context.spans.push_back({rows[index], features.items[index]});
    for (int32_t id = 0; id < count; ++id) ids.push_back(id);
  }
  Schedule<Pass> schedule(tape, pass.experts, inner,
                          ops::embed(tape, Tensor::from_host(pass.device(), ids), *queries_));
  for (const Block& block : query_blocks_) schedule.run(block);
  return {query_norm_->forward(tape, pass, schedule.stream().read()), rows};
}

Features Connector::forward(Tape& tape, const Pass& pass, const MediaItems& items,
                            Features features) const {
  if (norm_) features.values = norm_->forward(tape, pass, features.values);
  features = pooled(tape, items, features);
  if (queries_ != nullptr) features = queried(tape, pass, features);
  Var& x = features.values;
  for (const Linear& layer : projector_)
    x = layer.forward(tape,
                      &layer == &projector_.front() ? x : ops::activate(tape, x, kGelu, false));
  if (scale_ != nullptr) x = ops::scale(tape, x, *scale_);
  return features;
}

Cost Connector::cost(const Workload& work) const {
  Workload own = work_on_items(work, shape_, "queries", shape_.features(shape_.most_frames()));
  own.context_items = 1;
  own.context_rows = shape_.pooled_patches(shape_.most_frames());
  // What it gets, and that normed and pooled.
  const double inputs = 3 * own.bytes(own.sequences * own.items_in_sequence *
                                      shape_.patches(shape_.most_frames()) * shape_.width());
  Cost cost = cost_of(query_blocks_, own);
  for (const Linear& layer : projector_) cost.then(layer.cost(own, own.tokens()));
  (own.with_backward ? cost.saved : cost.scratch) += inputs;
  return cost;
}

}  // namespace moiety
