#include "launcher/hf/media_weights.h"

#include "google/protobuf/text_format.h"
#include "model/hf/encoder.h"

namespace moiety {
namespace {

namespace fs = std::filesystem;
using Floats = std::vector<float>;

ComputedTensor constant_tensor(const Shape& shape, float value) {
  return {shape, [=] { return Floats(element_count(shape), value); }};
}

ComputedTensor changed(const ComputedTensor& tensor, const std::function<void(Floats&)>& change) {
  return {tensor.shape, [=] {
            Floats values = tensor.values();
            change(values);
            return values;
          }};
}

ComputedTensor as_stored(const ComputedTensor& whole, const HfTensor& tensor) {
  return {tensor.shape, [=] {
            const Floats all = whole.values();
            Floats values(all.begin() + tensor.ours.begin, all.begin() + tensor.ours.end);
            if (tensor.layout != HfLayout::kKernel) return values;
            for (int64_t index = 0; index < std::ssize(all); ++index)
              values[place_in_kernel(index, tensor.shape)] = all[index];
            return values;
          }};
}

// transformers wants these, though they do not change the features that we take.
void add_unused(const MediaShape& shape, const std::string& family, ComputedTensors& tensors) {
  const int64_t width = shape.width();
  if (!shape.has_final_norm()) {
    const std::string norm =
        family == "clip" || family == "siglip" ? "post_layernorm" : "layernorm";
    tensors[norm + ".weight"] = constant_tensor({width}, 1);
    tensors[norm + ".bias"] = constant_tensor({width}, 0);
  }
  if (family != "vit") return;
  tensors["pooler.dense.weight"] = constant_tensor({width, width}, 0);
  tensors["pooler.dense.bias"] = constant_tensor({width}, 0);
}

}  // namespace

MediaWeights::MediaWeights(const fs::path& checkpoint, const config::Model& model)
    : model_(model), checkpoint_(checkpoint) {
  if (!has_more_than_text(model)) return;
  for (const ModelOutline whole(model); const Parameter& parameter : whole.parameters.all())
    left_[parameter.name] = parameter.shape;
  for (const ModelOutline text(text_model_of(model));
       const Parameter& parameter : text.parameters.all())
    left_.erase(parameter.name);
  for (const auto& [key, shape] : left_) keys_.insert(key);
}

ComputedTensor MediaWeights::ours(const std::string& key) {
  const Shape shape = left_.at(key);
  return {shape, [=, this] { return whole_tensor(checkpoint_, key, shape); }};
}

ComputedTensors MediaWeights::take_encoder(const MediaShape& shape) {
  const std::string family = exported_encoder_family(shape);
  const std::string prefix = concat(name_of(shape.modality()), ".encoder.");
  ComputedTensors tensors;
  // Whisper has no bias for its keys, which the softmax would not see.
  for (const HfPiece& piece : hf_encoder_pieces(shape, family)) {
    if (const HfTensor& tensor = piece.tensors.front(); !tensor.name.empty())
      tensors[tensor.name] = as_stored(ours(prefix + piece.key), tensor);
  }
  if (family == "clip") {
    // It has no bias for its patches, so their positions get ours.
    ComputedTensor& positions = tensors.at("embeddings.position_embedding.weight");
    positions = changed(positions, [bias = ours(prefix + "stem.0.bias").values()](Floats& values) {
      for (size_t index = bias.size(); index < values.size(); ++index)
        values[index] += bias[index % bias.size()];
    });
  }
  add_unused(shape, family, tensors);
  std::erase_if(left_, [&](const auto& each) { return each.first.starts_with(prefix); });
  return tensors;
}

ComputedTensors MediaWeights::take_llava_tensors(const std::string& family) {
  const MediaShape shape(model_, Modality::kImage);
  const std::string own = exported_encoder_family(shape);
  ComputedTensors tensors;
  for (auto& [name, tensor] : take_encoder(shape))
    tensors[concat("vision_tower.", own == "clip" || own == "siglip" ? "vision_model." : "",
                   name)] = tensor;

  const float scale =
      (shape.connector().has_scale() ? ours("image.connector.scale").values().front() : 1) /
      static_cast<float>(llava_feature_scale(model_, family));
  const int layers = shape.connector().projector_layers();
  for (int layer = 0; layer < layers; ++layer) {
    for (const char* kind : {"weight", "bias"}) {
      tensors[llava_projector_name(layer, kind)] = changed(
          ours(concat("image.connector.projector.", layer, ".", kind)), [=](Floats& values) {
            for (float& value : values) value *= layer + 1 == layers ? scale : 1;
          });
    }
  }
  if (const int64_t width = model_.width(); layers == 1) {
    tensors[llava_projector_name(1, "weight")] =
        changed(constant_tensor({width, width}, 0), [=](Floats& values) {
          for (int64_t row = 0; row < width; ++row) values[row * (width + 1)] = 1;
        });
    tensors[llava_projector_name(1, "bias")] = constant_tensor({width}, 0);
  }
  std::erase_if(left_, [](const auto& each) { return each.first.starts_with("image."); });
  return tensors;
}

std::vector<std::string> MediaWeights::write_apart(const fs::path& folder, FloatFormat format) {
  std::vector<std::string> written;
  const auto write = [&](const std::string& name, const ComputedTensors& tensors) {
    make_folder(folder / written.emplace_back(name));
    write_computed_tensors(folder / name / kSingleWeightFile, tensors, format);
    return folder / name;
  };
  for (const Modality modality : kMedia) {
    const MediaShape shape(model_, modality);
    if (exported_encoder_family(shape).empty() ||
        !left_.contains(concat(name_of(modality), ".encoder.positions")))
      continue;
    const fs::path own = write(concat(name_of(modality), "_encoder"), take_encoder(shape));
    write_atomically(own / "preprocessor_config.json",
                     write_preprocessor_config(shape).dump(2) + "\n");
    write_atomically(own / "config.json", write_encoder_config(shape).dump(2) + "\n");
  }
  if (left_.empty()) return written;
  ComputedTensors rest;
  for (const auto& [key, shape] : left_) rest[key] = ours(key);
  config::Model settings = model_;
  settings.clear_pretrained_config();
  std::string text;
  google::protobuf::TextFormat::PrintToString(settings, &text);
  write_atomically(write("remaining", rest) / "model.txtpb", text);
  return written;
}

}  // namespace moiety
