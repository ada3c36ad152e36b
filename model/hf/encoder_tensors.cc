#include "model/hf/encoder.h"
#include "model/media/encoder.h"

namespace moiety {
namespace {

HfNames encoder_names(const MediaShape& shape, const std::string& family) {
  using enum HfLayout;
  const int64_t width = shape.width();
  const config::Image& image = shape.model().image();
  const Shape patch{width, image.channels(), image.patch(), image.patch()};
  if (family == "vit" || family == "dinov2") {
    const bool is_vit = family == "vit";
    return {"encoder.layer.",
            {{"stem.0.weight", "embeddings.patch_embeddings.projection.weight", patch, kKernel},
             {"stem.0.bias", "embeddings.patch_embeddings.projection.bias"},
             {"class_token", "embeddings.cls_token", {1, 1, width}},
             {"positions", "embeddings.position_embeddings", {1, -1, width}, kGrid},
             {"attention_norm*", is_vit ? "layernorm_before.*" : "norm1.*"},
             {"attention.qkv*:q", "attention.attention.query.*"},
             {"attention.qkv*:k", "attention.attention.key.*"},
             {"attention.qkv*:v", "attention.attention.value.*"},
             {"attention.output*", "attention.output.dense.*"},
             {"feed_forward_norm*", is_vit ? "layernorm_after.*" : "norm2.*"},
             {"dense.up*", is_vit ? "intermediate.dense.*" : "mlp.fc1.*"},
             {"dense.down*", is_vit ? "output.dense.*" : "mlp.fc2.*"},
             {"attention_layer_scale", "layer_scale1.lambda1"},
             {"feed_forward_layer_scale", "layer_scale2.lambda1"},
             {"final_norm*", "layernorm.*"}}};
  }
  if (family == "clip" || family == "siglip") {
    return {"encoder.layers.",
            {{"stem.0.weight", "embeddings.patch_embedding.weight", patch, kKernel},
             {"stem.0.bias", family == "clip" ? "" : "embeddings.patch_embedding.bias"},
             {"final_norm*", "post_layernorm.*"},
             {"class_token", "embeddings.class_embedding", {width}},
             {"positions", "embeddings.position_embedding.weight", {}, kGrid},
             {"input_norm*", "pre_layrnorm.*"},
             {"attention_norm*", "layer_norm1.*"},
             {"feed_forward_norm*", "layer_norm2.*"},
             {"dense.up*", "mlp.fc1.*"},
             {"dense.down*", "mlp.fc2.*"}}};
  }
  return {"layers.",  // Whisper
          {{"stem.0.weight", "conv1.weight", {width, -1, 3}, kKernel},
           {"stem.0.bias", "conv1.bias"},
           {"stem.1.weight", "conv2.weight", {width, width, -1}, kKernel},
           {"stem.1.bias", "conv2.bias"},
           {"positions", "embed_positions.weight", {}, kLine},
           {"attention_norm*", "self_attn_layer_norm.*"},
           {"attention.qkv.bias:k"},
           {"feed_forward_norm*", "final_layer_norm.*"},
           {"dense.up*", "fc1.*"},
           {"dense.down*", "fc2.*"},
           {"final_norm*", "layer_norm.*"}}};
}

}  // namespace

std::vector<HfPiece> hf_encoder_pieces(const MediaShape& shape, const std::string& family) {
  ParameterStore store;
  const Encoder encoder(shape, Scope(store, 0));
  HfNames names = encoder_names(shape, family);
  // CLIP, SigLIP and Whisper have these in common.
  names.rows.insert(names.rows.end(), {{"attention.qkv*:q", "self_attn.q_proj.*"},
                                       {"attention.qkv*:k", "self_attn.k_proj.*"},
                                       {"attention.qkv*:v", "self_attn.v_proj.*"},
                                       {"attention.output*", "self_attn.out_proj.*"}});
  std::vector<HfPiece> pieces;
  for (const Parameter& parameter : store.all())
    std::ranges::move(names.pieces_of(parameter, shape.model()), std::back_inserter(pieces));
  return pieces;
}

}  // namespace moiety
