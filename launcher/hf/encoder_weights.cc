#include "launcher/hf/encoder_weights.h"

#include <algorithm>
#include <cmath>

#include "runtime/math/arithmetic.h"

namespace moiety {
namespace {

// A file may hold the encoder alone, or as a part of a larger model.
std::string prefix_of(const WeightFiles& files, const std::string& landmark) {
  for (const auto& [name, weight] : files.weights()) {
    if (name.ends_with(landmark)) return name.substr(0, name.size() - landmark.size());
  }
  return "";
}

// A square grid is one row longer if it has a class token.
int64_t side_of_grid(int64_t rows) { return std::lround(std::sqrt(larger(1, rows - 1))); }
int64_t rows_before_grid(int64_t rows) {
  return rows > side_of_grid(rows) * side_of_grid(rows) ? 1 : 0;
}

std::vector<float> channels_last(const std::vector<float>& kernel, const Shape& shape) {
  std::vector<float> values(kernel.size());
  for (int64_t index = 0; index < std::ssize(kernel); ++index)
    values[index] = kernel[place_in_kernel(index, shape)];
  return values;
}

// The four points of `from` that point `index` of `to` is made of, and their weights. This is the
// bicubic interpolation of PyTorch.
std::array<std::pair<int64_t, double>, 4> cubic_taps(int64_t index, int64_t to, int64_t from) {
  constexpr double kSharpness = -0.75;
  const double place =
      static_cast<double>((2 * index + 1) * from - to) / static_cast<double>(2 * to);
  std::array<std::pair<int64_t, double>, 4> taps;
  auto point = static_cast<int64_t>(std::floor(place)) - 1;
  for (auto& tap : taps) {
    const double d = std::abs(place - static_cast<double>(point));
    tap = {std::clamp<int64_t>(point++, 0, from - 1),
           d <= 1 ? ((kSharpness + 2) * d - kSharpness - 3) * d * d + 1
                  : (((d - 5) * d + 8) * d - 4) * kSharpness};
  }
  return taps;
}

std::vector<float> resized_grid(const std::vector<float>& positions, int64_t rows, int64_t width) {
  const int64_t from = side_of_grid(std::ssize(positions) / width);
  const int64_t to = side_of_grid(rows);
  const int64_t first = rows_before_grid(rows);
  std::vector<double> sums(positions.begin(), positions.begin() + first * width);
  sums.resize(rows * width);
  for (int64_t point = 0; point < to * to; ++point) {
    for (const auto& [y, down] : cubic_taps(point / to, to, from)) {
      for (const auto& [x, across] : cubic_taps(point % to, to, from)) {
        for (int64_t i = 0; i < width; ++i) {
          sums[(first + point) * width + i] +=
              down * across * positions[(first + y * from + x) * width + i];
        }
      }
    }
  }
  return {sums.begin(), sums.end()};
}

// A table of positions may have more rows than ours, or be another square.
void check_shape(const WeightFiles::Source& source) {
  const Shape& stored = source.weight->shape;
  Shape wanted = source.shape;
  if (const size_t axis = wanted.size() - 2; stored.size() == wanted.size()) {
    if (source.layout == HfLayout::kLine) wanted[axis] = larger(wanted[axis], stored[axis]);
    if (source.layout == HfLayout::kGrid) {
      const int64_t side = side_of_grid(smaller(stored[axis], INT32_MAX));
      wanted[axis] = rows_before_grid(wanted[axis]) + side * side;
    }
  }
  source.weight->check(wanted);
}

void read_converted(const WeightFiles::Source& source, const Slice& run) {
  if (source.weight == nullptr) return run.data.clear();
  const Shape& stored = source.weight->shape;
  const bool is_kernel = source.layout == HfLayout::kKernel;
  if (!is_kernel && (source.layout != HfLayout::kGrid || stored == source.shape)) {
    return source.read_into(run.data, run.elements);
  }
  std::vector<float> values = source.weight->read({0, element_count(stored)});
  values = is_kernel ? channels_last(values, stored)
                     : resized_grid(values, source.ours.size() / stored.back(), stored.back());
  const int64_t first = source.runs(run.elements).front().first;
  const Range there{first, first + run.elements.size()};
  ops::convert_into(run.data, Tensor::from_host(run.data.device(), values).elements(there));
}

bool is_own_llava_tower(const config::Model& model) {
  return model.has_pretrained_config() &&
         model.image().encoder().pretrained() == model.pretrained();
}

// With no activation between its layers, the second must change nothing, as in our own exports.
void match_projector(const MediaShape& shape, WeightFiles& files) {
  const int64_t width = shape.model().width();
  const int layers = shape.connector().projector_layers();
  const std::string prefix = prefix_of(files, llava_projector_name(0, "weight"));
  const bool has_biases = files.find(prefix + llava_projector_name(0, "bias")) != nullptr;
  for (int layer = 0; layer < 2; ++layer) {
    for (const auto& [kind, size] :
         {std::pair("weight", Shape{width, layer == 0 ? shape.width() : width}),
          {"bias", {width}}}) {
      const std::string name =
          size.size() > 1 || has_biases ? prefix + llava_projector_name(layer, kind) : "";
      const WeightFiles::Source source =
          files.match({concat("image.connector.projector.", layer, ".", kind),
                       size,
                       -1,
                       {{name, size, {0, element_count(size)}}}});
      if (source.weight == nullptr) continue;
      check_shape(source);
      if (layer < layers) continue;
      for (int64_t index = 0; const float value : source.weight->read(source.ours)) {
        if (value != (size.size() > 1 && index++ % (width + 1) == 0 ? 1.0F : 0.0F))
          refuse(shape.model().pretrained(),
                 " has a projector of two layers, which needs GELU between them and "
                 "model.image.connector.projector_layers=2");
      }
    }
  }
}

}  // namespace

EncoderWeights::EncoderWeights(const config::Model& model) {
  for (const Modality modality : kMedia) {
    const MediaShape shape(model, modality);
    if (!shape.enabled() || shape.encoder().pretrained().empty()) continue;
    WeightFiles& files = files_.emplace_back(shape.encoder().pretrained());
    std::vector<HfPiece> pieces = hf_encoder_pieces(shape, shape.encoder().family());
    const std::string prefix = prefix_of(files, pieces.front().tensors.front().name);
    for (HfPiece& piece : pieces) {
      piece.key = concat(name_of(modality), ".encoder.", piece.key);
      for (HfTensor& tensor : piece.tensors) {
        if (!tensor.name.empty()) tensor.name.insert(0, prefix);
      }
      if (const auto source = files.match(piece); source.weight != nullptr) check_shape(source);
    }
    if (shape.is_image() && is_own_llava_tower(model)) match_projector(shape, files);
  }
}

bool EncoderWeights::fill(const Slice& slice) const {
  return std::ranges::any_of(files_,
                             [&](auto& files) { return files.fill(slice, read_converted); });
}

}  // namespace moiety
