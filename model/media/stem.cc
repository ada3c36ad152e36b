#include "model/media/stem.h"

#include "model/nn/mlp.h"
#include "runtime/ops/norm.h"

namespace moiety {
namespace {

constexpr int64_t kStemGroups = 8;

// Each halves the sides and doubles the channels. A projection of each point follows.
std::vector<StemLayer> image_stem(const config::Image& image) {
  const int64_t width = image.encoder().width();
  std::vector<StemLayer> layers;
  int64_t channels = image.channels();
  for (int64_t left = image.patch() / 2; left >= 1; left /= 2) {
    const int64_t outputs = round_up(divide_up(width, left), kStemGroups);
    layers.push_back({{{3, 3}, {2, 2}, {1, 1}}, channels, outputs, true, true});
    channels = outputs;
  }
  layers.push_back({{{1, 1}, {1, 1}}, channels, width});
  return layers;
}

// Whisper's, when a patch is two frames.
std::vector<StemLayer> audio_stem(const config::Audio& audio) {
  const int64_t width = audio.encoder().width();
  const int64_t patch = audio.patch();
  return {{{{3, 1}, {1, 1}, {1, 0}}, audio.bins(), width, false, true},
          {{{patch + 1, 1}, {patch, 1}, {1, 0}}, width, width, false, true}};
}

// One projection of each patch, or convolutions that come to as many rows.
std::vector<StemLayer> stem_layers(const MediaShape& shape) {
  if (!shape.encoder().stem()) {
    return {{patch_window(shape), input_channels(shape), shape.encoder().width()}};
  }
  return shape.is_image() ? image_stem(shape.model().image()) : audio_stem(shape.model().audio());
}

}  // namespace

Stem::Stem(const MediaShape& shape, const Scope& scope) : shape_(shape) {
  for (const StemLayer& layer : stem_layers(shape)) {
    const std::string name = concat(convolutions_.size());
    Convolution& added = convolutions_.emplace_back(
        layer, Linear(scope, name, layer.outputs, layer.window.size.points() * layer.inputs,
                      Bias::kNested));
    if (!layer.normed) continue;
    added.norm = &scope.within(name).ones("norm", layer.outputs);
    added.norm_bias = &scope.within(name).zeros("norm_bias", layer.outputs);
  }
}

Features Stem::forward(Tape& tape, const ParameterStore& store, const MediaItems& items) const {
  Extents extents = input_extents(shape_, items);
  Var x;
  for (const auto& [layer, linear, norm, norm_bias] : convolutions_) {
    if (!x.defined()) {
      x = Var(input_windows(store, shape_, items, layer.window), false);
    } else if (layer.window.size.points() > 1) {
      x = windows_of(tape, x, extents, layer.window);
    }
    x = linear.forward(tape, x);
    for (Extent& extent : extents) extent = layer.window.output(extent);
    if (layer.normed) {
      x = ops::group_norm(tape, x, extents.empty() ? 1 : extents.front().points(), kStemGroups,
                          *norm, *norm_bias, static_cast<float>(shape_.encoder().norm_epsilon()));
    }
    if (layer.activated) x = ops::activate(tape, x, kGelu, false);
  }
  std::vector<int64_t> sizes;
  for (const Extent extent : extents) sizes.push_back(extent.points());
  return {x, laid_out(sizes)};
}

Cost Stem::cost(const Workload& work) const {
  const int64_t size = shape_.model().image().size();
  Extent extent = shape_.is_image() ? Extent{size, size} : Extent{shape_.most_frames(), 1};
  Cost total;
  for (const auto& [layer, linear, norm, norm_bias] : convolutions_) {
    extent = layer.window.output(extent);
    const double rows = real(work.sequences * work.items_in_sequence * extent.points());
    Cost cost = linear.cost(work, rows);
    if (layer.normed) cost.saved += work.if_backward(rows * work.bytes(layer.outputs));
    // The indices and weights that say which points are in each window, and their transpose.
    cost.scratch += rows * 6 * kWord * real(layer.window.size.points());
    total.then(cost);
  }
  return total;
}

}  // namespace moiety
