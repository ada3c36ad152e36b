#include "model/hf/encoder.h"

namespace moiety {
namespace {

using TensorKind = HfEncoderTensor::Kind;

struct HfBlockNames {
  const char* layers;
  const char* attention_norm;
  std::array<const char*, 3> qkv;
  const char* output;
  const char* feed_forward_norm;
  const char* up;
  const char* down;
  bool keys_have_bias = true;
};

constexpr HfBlockNames kVitBlock{
    "encoder.layer.",
    "layernorm_before",
    {"attention.attention.query", "attention.attention.key", "attention.attention.value"},
    "attention.output.dense",
    "layernorm_after",
    "intermediate.dense",
    "output.dense"};
constexpr std::array kProjections{"self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"};
constexpr HfBlockNames kClipBlock{
    "encoder.layers.", "layer_norm1", kProjections, "self_attn.out_proj",
    "layer_norm2",     "mlp.fc1",     "mlp.fc2"};
constexpr HfBlockNames kWhisperBlock{"layers.",
                                     "self_attn_layer_norm",
                                     kProjections,
                                     "self_attn.out_proj",
                                     "final_layer_norm",
                                     "fc1",
                                     "fc2",
                                     false};

class EncoderLister {
 public:
  explicit EncoderLister(const MediaShape& shape) : shape_(shape), width_(shape.width()) {
    const std::string& family = shape.encoder().family();
    if (family == "whisper") {
      add_whisper();
    } else {
      family == "vit" ? add_vit() : add_clip();
    }
  }

  HfEncoderTensors take() { return std::move(tensors_); }

 private:
  void add(const std::string& ours, HfEncoderTensor theirs) {
    tensors_[ours].push_back(std::move(theirs));
  }

  void add_norm(const std::string& ours, const std::string& theirs) {
    add(ours, {theirs + ".weight", {width_}});
    add(ours + "_bias", {theirs + ".bias", {width_}});
  }

  // A shape of more than two axes is a convolution's.
  void add_affine(const std::string& ours, const std::string& theirs, const Shape& shape,
                  bool has_bias = true) {
    add(ours + ".weight",
        {theirs + ".weight", shape, shape.size() > 2 ? TensorKind::kKernel : TensorKind::kPlain});
    add(ours + ".bias", {has_bias ? theirs + ".bias" : "", {shape[0]}});
  }

  void add_blocks(const HfBlockNames& names) {
    const int64_t heads = shape_.heads().query_width();
    const int64_t inner = shape_.encoder().inner_width();
    for (int layer = 0; layer < shape_.encoder().layers(); ++layer) {
      const std::string ours = concat("layers.", layer, ".");
      const std::string theirs = concat(names.layers, layer, ".");
      add_norm(ours + "attention_norm", theirs + names.attention_norm);
      for (size_t part = 0; part < names.qkv.size(); ++part) {
        add_affine(ours + "attention.qkv", theirs + names.qkv[part], {heads, width_},
                   part != 1 || names.keys_have_bias);
      }
      add_affine(ours + "attention.output", theirs + names.output, {width_, heads});
      add_norm(ours + "feed_forward_norm", theirs + names.feed_forward_norm);
      add_affine(ours + "dense.up", theirs + names.up, {inner, width_});
      add_affine(ours + "dense.down", theirs + names.down, {width_, inner});
    }
  }

  Shape patch_kernel() const {
    const config::Image& image = shape_.model().image();
    return {width_, image.channels(), image.patch(), image.patch()};
  }

  void add_vit() {
    add_affine("stem.0", "embeddings.patch_embeddings.projection", patch_kernel());
    add("class_token", {"embeddings.cls_token", {1, 1, width_}});
    add("positions",
        {"embeddings.position_embeddings", {1, 1 + shape_.patches(0), width_}, TensorKind::kGrid});
    add_blocks(kVitBlock);
    add_norm("final_norm", "layernorm");
  }

  void add_clip() {
    add_affine("stem.0", "embeddings.patch_embedding", patch_kernel(), false);
    add("class_token", {"embeddings.class_embedding", {width_}});
    add("positions", {"embeddings.position_embedding.weight",
                      {1 + shape_.patches(0), width_},
                      TensorKind::kGrid});
    add_norm("input_norm", "pre_layrnorm");
    add_blocks(kClipBlock);
  }

  void add_whisper() {
    const config::Audio& audio = shape_.model().audio();
    add_affine("stem.0", "conv1", {width_, audio.bins(), 3});
    add_affine("stem.1", "conv2", {width_, width_, audio.patch() + 1});
    add("positions", {"embed_positions.weight",
                      {shape_.patches(audio.max_frames()), width_},
                      TensorKind::kLine});
    add_blocks(kWhisperBlock);
    add_norm("final_norm", "layer_norm");
  }

  const MediaShape& shape_;
  int64_t width_;
  HfEncoderTensors tensors_;
};

}  // namespace

HfEncoderTensors hf_encoder_tensors(const MediaShape& shape) { return EncoderLister(shape).take(); }

}  // namespace moiety
