#include "model/config/architecture.h"

#include "absl/algorithm/container.h"
#include "model/config/expert_sets.h"
#include "model/config/media_shape.h"
#include "runtime/base/error.h"

namespace moiety {
namespace {

void check_layers(const config::Model& model, const auto& layers, const char* field) {
  for (const int layer : layers) {
    if (layer >= model.layers()) {
      refuse(field, " names layer ", layer, ", but the layers are 0 to ", model.layers() - 1);
    }
  }
}

void resolve_attention(config::Model& model) {
  config::Attention& attention = *model.mutable_attention();
  if (!attention.has_kv_heads()) attention.set_kv_heads(attention.heads());
  if (attention.heads() % attention.kv_heads() != 0) {
    refuse("model.attention.kv_heads (", attention.kv_heads(),
           ") must divide model.attention.heads (", attention.heads(), ")");
  }
  if (!attention.has_head_size()) {
    if (model.width() % attention.heads() != 0) {
      refuse("model.attention.heads (", attention.heads(), ") must divide model.width (",
             model.width(), "), unless model.attention.head_size is set");
    }
    attention.set_head_size(model.width() / attention.heads());
  }
  if (attention.head_size() % 2 != 0) {
    refuse("model.attention.head_size is ", attention.head_size(), ", but RoPE needs it even");
  }
  check_layers(model, attention.full_layers(), "model.attention.full_layers");
}

void resolve_experts(config::Model& model) {
  config::Experts& experts = *model.mutable_experts();
  config::Router& router = *model.mutable_router();
  if (!experts.has_width()) experts.set_width(model.width());
  if (experts.count() > 0 && router.top_k() > experts.count()) {
    refuse("model.router.top_k (", router.top_k(), ") is more than model.experts.count (",
           experts.count(), ")");
  }
  if (experts.shared_gate() && experts.shared_width() == 0) {
    refuse("model.experts.shared_gate needs a model.experts.shared_width above 0");
  }
  if (!router.has_renormalize()) router.set_renormalize(router.top_k() > 1);
  if (!router.has_selection_bias()) router.set_selection_bias(router.bias_rate() > 0);
  if (!router.selection_bias() && router.bias_rate() > 0) {
    if (router.has_bias_rate()) refuse("model.router.bias_rate needs model.router.selection_bias");
    router.set_bias_rate(0);
  }
  check_expert_sets(model);
  check_layers(model, model.dense().layers(), "model.dense.layers");
  if (!model.dense().has_width() && moe_layer_count(model) < model.layers()) {
    model.mutable_dense()->set_width(experts.width() * router.top_k());
  }
}

void check_tokens(const config::Model& model) {
  const auto check = [&](int id, const char* field) {
    if (id >= model.vocabulary()) {
      refuse(field, " is ", id, ", but the ids are 0 to ", model.vocabulary() - 1);
    }
  };
  for (const int id : model.stop_tokens()) check(id, "one of model.stop_tokens");
  check(model.start_token(), "model.start_token");
  check(model.padding_token(), "model.padding_token");
}

void check_parts(const config::Model& model) {
  if (model.norm().shared() && model.norm().placement() != config::Norm::SANDWICH) {
    refuse("model.norm.shared needs model.norm.placement=SANDWICH");
  }
  if (model.activation() != config::SILU && moe_layer_count(model) == model.layers() &&
      model.experts().shared_width() == 0) {
    refuse(
        "model.activation is for dense layers and shared experts, and the model has neither. "
        "Set model.experts.shared_width or model.dense.layers");
  }
  const config::OutputHeads& heads = model.heads();
  if (heads.contrastive_width() > 0 && !takes_media(model)) {
    refuse("model.heads.contrastive_width needs a model.image.fusion or a model.audio.fusion");
  }
  if (!heads.language() && heads.classes() + heads.actions() + heads.contrastive_width() == 0) {
    refuse(
        "with model.heads.language=false, the model needs model.heads.classes, "
        "model.heads.actions or model.heads.contrastive_width");
  }
}

}  // namespace

void resolve_architecture(config::Model& model) {
  resolve_attention(model);
  resolve_experts(model);
  check_tokens(model);
  resolve_media(model);
  check_parts(model);
}

void clear_origin_and_training(config::Model& model) {
  model.clear_hf_config();
  model.clear_family();
  model.clear_pretrained();
  model.clear_pretrained_config();
  model.clear_tokenizer();
  model.clear_init_deviation();
  model.clear_upcycle_noise();
  model.clear_dropout();
  model.clear_stop_tokens();
  model.clear_start_token();
  model.clear_padding_token();
  model.clear_context_length();
  model.mutable_router()->clear_bias_rate();
  model.mutable_heads()->clear_contrastive_temperature();
}

Heads heads_of(const config::Model& model) {
  return {model.attention().heads(), model.attention().kv_heads(), model.attention().head_size()};
}

Heads cross_heads_of(const config::Model& model) {
  const config::CrossAttention& cross = model.cross_attention();
  return {cross.heads(), cross.heads(), cross.head_size()};
}

int64_t window_of(const config::Model& model, int layer) {
  const config::Attention& attention = model.attention();
  return absl::c_linear_search(attention.full_layers(), layer) ? 0 : attention.window();
}

bool is_moe_layer(const config::Model& model, int layer) {
  return model.experts().count() > 0 && !absl::c_linear_search(model.dense().layers(), layer);
}

int moe_layer_count(const config::Model& model) {
  int count = 0;
  for (int layer = 0; layer < model.layers(); ++layer) count += is_moe_layer(model, layer) ? 1 : 0;
  return count;
}

}  // namespace moiety
