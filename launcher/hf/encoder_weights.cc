#include "launcher/hf/encoder_weights.h"

#include "runtime/ops/arithmetic.h"

namespace moiety {
namespace {

// A file may hold the encoder alone, or as a part of a larger model.
std::string prefix_of(const WeightFiles& files, const std::string& landmark) {
  for (const auto& [name, file] : files.file_of()) {
    if (name.ends_with(landmark)) return name.substr(0, name.size() - landmark.size());
  }
  return "";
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
      Source& source = sources_[concat(name_of(shape.modality()), ".encoder.", ours)].emplace_back(
          part, nullptr, element_count(part.shape));
      if (part.name.empty()) continue;
      auto& [name, wanted, channels, may_be_longer] = source.tensor;
      name.insert(0, prefix);
      const auto found = files.file_of().find(name);
      if (found == files.file_of().end()) refuse(folder, " has no tensor ", name);
      source.file = found->second;
      const Shape& stored = source.file->tensors().at(name).shape;
      if (may_be_longer && !stored.empty()) wanted[0] = larger(wanted[0], stored[0]);
      source.file->format_of(name, wanted);
    }
  }
}

void EncoderWeights::Source::read_into(const Tensor& target, Range elements) const {
  if (file == nullptr) return target.clear();
  if (tensor.channels == 0) return file->read_into(target, tensor.name, tensor.shape, elements);
  std::vector<float> stored(size);
  const FloatFormat format = file->format_of(tensor.name, tensor.shape);
  file->stream(tensor.name, tensor.shape, {0, size}, [&](auto bytes, Range piece) {
    decode_floats(format, bytes, std::span(stored).subspan(piece.begin, piece.size()));
  });
  const int64_t row = size / tensor.shape[0];
  const int64_t taps = row / tensor.channels;
  std::vector<float> values;
  for (int64_t index = elements.begin; index < elements.end; ++index) {
    const int64_t column = index % row;
    values.push_back(
        stored[index - column + column % tensor.channels * taps + column / tensor.channels]);
  }
  ops::convert_into(target, Tensor::from_host(target.device(), values));
}

bool EncoderWeights::fill(const Slice& slice) const {
  const auto found = sources_.find(slice.parameter->name);
  if (found == sources_.end()) return false;
  const Range wanted = slice.elements;
  int64_t first = 0;
  for (const Source& source : found->second) {
    const Range both{larger(wanted.begin, first), smaller(wanted.end, first + source.size)};
    if (both.size() > 0) {
      source.read_into(slice.data.elements({both.begin - wanted.begin, both.end - wanted.begin}),
                       {both.begin - first, both.end - first});
    }
    first += source.size;
  }
  return true;
}

}  // namespace moiety
