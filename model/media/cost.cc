#include "model/media/cost.h"

#include <algorithm>

#include "model/architecture.h"
#include "model/media/stem.h"

namespace moiety {
namespace {

class CostCounter {
 public:
  void add_tower(const MediaShape& shape) {
    const int64_t frames = shape.model().audio().max_frames();
    if (shape.fusion() != config::NATIVE) {
      add_stem(shape);
      for (int layer = 0; layer < shape.encoder().layers(); ++layer) {
        add_block(shape, shape.class_tokens() + shape.patches(frames), true);
      }
    }
    const int64_t features = shape.features(frames);
    const int64_t read = shape.pooled_patches(frames);
    const int64_t inner = shape.heads().query_width();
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
    for (int layer = 0; layer < model.layers(); layer += model.cross_attention().every()) {
      add_linear(features, model.width(), 2 * cross_heads_of(model).key_width());
    }
  }

  const MediaCost& cost() const { return cost_; }

 private:
  void add_linear(int64_t rows, int64_t inputs, int64_t outputs) {
    cost_.flops += static_cast<double>(2 * rows * inputs) * static_cast<double>(outputs);
    cost_.kept += static_cast<double>(rows * (inputs + outputs));
    cost_.kept_recomputing += static_cast<double>(rows * (inputs + outputs));
  }

  void add_stem(const MediaShape& shape) {
    const int64_t size = shape.model().image().size();
    Extent extent =
        shape.is_image() ? Extent{size, size} : Extent{shape.model().audio().max_frames(), 1};
    for (const StemLayer& layer : stem_layers(shape)) {
      extent = layer.window.output(extent);
      add_linear(extent.points(), layer.window.size.points() * layer.inputs, layer.outputs);
    }
  }

  void add_block(const MediaShape& shape, int64_t rows, bool may_recompute) {
    const int64_t heads = shape.heads().query_width();
    const int64_t inner = shape.encoder().inner_width();
    const auto kept = static_cast<double>(rows * (4 * shape.width() + 4 * heads + 2 * inner));
    cost_.flops += static_cast<double>(4 * rows) *
                   static_cast<double>(shape.width() * (2 * heads + inner) + rows * heads);
    cost_.kept += kept;
    cost_.kept_recomputing += may_recompute ? static_cast<double>(rows * shape.width()) : kept;
    cost_.passing = std::max(cost_.passing, kept);
  }

  MediaCost cost_;
};

}  // namespace

MediaCost media_cost(const config::Model& model) {
  CostCounter counter;
  for (const Modality modality : kMedia) {
    if (const MediaShape shape(model, modality); shape.enabled()) counter.add_tower(shape);
  }
  return counter.cost();
}

}  // namespace moiety
