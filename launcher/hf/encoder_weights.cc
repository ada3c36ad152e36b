#include "launcher/hf/encoder_weights.h"

#include <algorithm>
#include <cmath>

#include "runtime/math/arithmetic.h"

namespace moiety {
namespace {

// A file may hold the encoder alone, or as a part of a larger model.
std::string prefix_of(const WeightFiles& files, const std::string& landmark) {
  for (const auto& [name, file] : files.file_of()) {
    if (name.ends_with(landmark)) return name.substr(0, name.size() - landmark.size());
  }
  return "";
}

int64_t side_of_grid(int64_t rows) { return std::lround(std::sqrt(larger(1, rows - 1))); }

std::vector<float> channels_last(const std::vector<float>& kernel, const Shape& shape) {
  const int64_t row = std::ssize(kernel) / shape[0];
  const int64_t channels = shape[1];
  std::vector<float> values;
  for (int64_t index = 0; index < std::ssize(kernel); ++index) {
    const int64_t column = index % row;
    values.push_back(
        kernel[index - column + column % channels * (row / channels) + column / channels]);
  }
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
  std::vector<double> sums(positions.begin(), positions.begin() + width);
  sums.resize(rows * width);
  for (int64_t point = 0; point < to * to; ++point) {
    for (const auto& [y, down] : cubic_taps(point / to, to, from)) {
      for (const auto& [x, across] : cubic_taps(point % to, to, from)) {
        for (int64_t i = 0; i < width; ++i) {
          sums[(1 + point) * width + i] +=
              down * across * positions[(1 + y * from + x) * width + i];
        }
      }
    }
  }
  return {sums.begin(), sums.end()};
}

}  // namespace

EncoderWeights::EncoderWeights(const config::Model& model) {
  for (const Modality modality : kMedia) {
    const MediaShape shape(model, modality);
    if (shape.enabled() && !shape.encoder().pretrained().empty()) add(shape);
  }
}

void EncoderWeights::add(const MediaShape& shape) {
  const std::string& folder = shape.encoder().pretrained();
  const WeightFiles& files = files_.emplace_back(folder);
  const HfEncoderTensors tensors = hf_encoder_tensors(shape);
  const std::string prefix = prefix_of(files, tensors.at("stem.0.weight").front().name);
  for (const auto& [ours, parts] : tensors) {
    for (const HfEncoderTensor& part : parts) {
      Source& source =
          sources_[concat(name_of(shape.modality()), ".encoder.", ours)].emplace_back(part);
      if (part.name.empty()) continue;
      const std::string& name = source.tensor.name.insert(0, prefix);
      const auto found = files.file_of().find(name);
      if (found == files.file_of().end()) refuse(folder, " has no tensor ", name);
      source.file = found->second;
      source.stored = source.file->tensors().at(name).shape;
      source.check_shape();
    }
  }
}

void EncoderWeights::Source::check_shape() const {
  using Kind = HfEncoderTensor::Kind;
  Shape wanted = tensor.shape;
  if ((tensor.kind == Kind::kLine || tensor.kind == Kind::kGrid) &&
      stored.size() == wanted.size()) {
    const size_t axis = wanted.size() - 2;
    const int64_t side = side_of_grid(smaller(stored[axis], INT32_MAX));
    wanted[axis] =
        tensor.kind == Kind::kGrid ? 1 + side * side : larger(wanted[axis], stored[axis]);
  }
  file->format_of(tensor.name, wanted);
}

void EncoderWeights::Source::read_into(const Tensor& target, Range elements) const {
  using Kind = HfEncoderTensor::Kind;
  if (file == nullptr) return target.clear();
  if (tensor.kind != Kind::kKernel && (tensor.kind != Kind::kGrid || stored == tensor.shape)) {
    return file->read_into(target, tensor.name, stored, elements);
  }
  std::vector<float> values(element_count(stored));
  const FloatFormat format = file->format_of(tensor.name, stored);
  file->stream(tensor.name, stored, {0, std::ssize(values)}, [&](auto bytes, Range piece) {
    decode_floats(format, bytes, std::span(values).subspan(piece.begin, piece.size()));
  });
  values = tensor.kind == Kind::kKernel
               ? channels_last(values, stored)
               : resized_grid(values, element_count(tensor.shape) / stored.back(), stored.back());
  ops::convert_into(target, Tensor::from_host(target.device(), values).elements(elements));
}

bool EncoderWeights::fill(const Slice& slice) const {
  const auto found = sources_.find(slice.parameter->name);
  if (found == sources_.end()) return false;
  const Range wanted = slice.elements;
  int64_t first = 0;
  for (const Source& source : found->second) {
    const int64_t size = element_count(source.tensor.shape);
    const Range both{larger(wanted.begin, first), smaller(wanted.end, first + size)};
    if (both.size() > 0) {
      source.read_into(slice.data.elements({both.begin - wanted.begin, both.end - wanted.begin}),
                       {both.begin - first, both.end - first});
    }
    first += size;
  }
  return true;
}

}  // namespace moiety
