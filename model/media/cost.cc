#include "model/media/cost.h"

#include <algorithm>

#include "model/config/architecture.h"
#include "model/media/stem.h"

namespace moiety {
namespace {

// Counts for one item.
class CostCounter {
 public:
  explicit CostCounter(const MediaShape& shape) {
    const int64_t frames = shape.model().audio().max_frames();
    cost_.decoded = static_cast<double>(shape.patches(frames) * shape.patch_width());
    if (shape.fusion() != config::NATIVE) {
      add_stem(shape);
      for (int layer = 0; layer < shape.encoder().layers(); ++layer) {
        add_block(shape, shape.class_tokens() + shape.patches(frames), true);
      }
    }
    const int64_t features = shape.features(frames);
    if (shape.fusion() != config::NATIVE) {
      cost_.attention.push_back(
          {shape.heads(), larger(features, shape.class_tokens() + shape.patches(frames)), 1});
    }
    const int64_t read = shape.pooled_patches(frames);
    const int64_t inner = shape.heads().query_width();
    keep(3 * shape.patches(frames) * shape.width());  // by the norms outside the blocks
    if (shape.fusion() == config::QUERY) {
      for (int layer = 0; layer < shape.connector().query_layers(); ++layer) {
        add_block(shape, features, false);
        add_linear(features, shape.width(), 2 * inner);
        add_linear(read, shape.width(), 2 * inner);
        cost_.flops += static_cast<double>(4 * features * read * inner);
      }
    }
    const config::Model& model = shape.model();
    add_linear(features, shape.width(), model.width());
    if (shape.connector().projector_layers() > 1)
      add_linear(features, model.width(), model.width());
    if (shape.fusion() != config::GATED) return;
    cost_.gated_items = 1;
    cost_.gated_features = features;
    for (int layer = 0; layer < model.layers(); layer += model.cross_attention().every()) {
      add_linear(features, model.width(), 2 * cross_heads_of(model).key_width());
    }
  }

  const MediaCost& cost() const { return cost_; }

 private:
  void add_linear(int64_t rows, int64_t inputs, int64_t outputs) {
    cost_.flops += static_cast<double>(2 * rows * inputs) * static_cast<double>(outputs);
    keep(rows * (inputs + outputs));
  }

  void keep(int64_t values) {
    cost_.kept += static_cast<double>(values);
    cost_.kept_recomputing += static_cast<double>(values);
  }

  void add_stem(const MediaShape& shape) {
    const int64_t size = shape.model().image().size();
    Extent extent =
        shape.is_image() ? Extent{size, size} : Extent{shape.model().audio().max_frames(), 1};
    for (const StemLayer& layer : stem_layers(shape)) {
      extent = layer.window.output(extent);
      const int64_t inputs = layer.window.size.points() * layer.inputs;
      add_linear(extent.points(), inputs, layer.outputs);
      if (layer.normed) keep(extent.points() * layer.outputs);
      // The windows' gradient, and the indices and weights that say which points are in each.
      cost_.passing = std::max(
          cost_.passing, static_cast<double>(extent.points() * (inputs + layer.outputs +
                                                                6 * layer.window.size.points())));
    }
  }

  void add_block(const MediaShape& shape, int64_t rows, bool may_recompute) {
    const int64_t heads = shape.heads().query_width();
    const int64_t inner = shape.encoder().inner_width();
    const auto kept = static_cast<double>(
        rows * (4 * shape.width() + 4 * heads + 2 * inner + 4 * shape.heads().queries));
    cost_.flops += static_cast<double>(4 * rows) *
                   static_cast<double>(shape.width() * (2 * heads + inner) + rows * heads);
    cost_.kept += kept;
    cost_.kept_recomputing += may_recompute ? static_cast<double>(rows * shape.width()) : kept;
    cost_.passing = std::max(cost_.passing, kept);
  }

  MediaCost cost_;
};

}  // namespace

MediaCost media_cost(const config::Model& model, ItemCounts items) {
  MediaCost all;
  for (const Modality modality : kMedia) {
    const MediaShape shape(model, modality);
    if (!shape.enabled()) continue;
    const MediaCost one = CostCounter(shape).cost();
    const int64_t count = shape.is_image() ? items.images : items.clips;
    const auto times = static_cast<double>(count);
    all.flops += times * one.flops;
    all.kept += times * one.kept;
    all.kept_recomputing += times * one.kept_recomputing;
    all.passing = std::max(all.passing, times * one.passing);
    for (const MediaCost::Attention& each : one.attention) {
      all.attention.push_back({each.heads, each.length, count});
    }
    all.gated_items += count * one.gated_items;
    all.gated_features += count * one.gated_features;
    all.decoded += one.decoded;
  }
  return all;
}

}  // namespace moiety
