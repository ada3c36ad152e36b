#include "model/config/architecture.h"

#include "absl/algorithm/container.h"
#include "model/config/expert_sets.h"
#include "model/config/media_shape.h"
#include "model/config/recurrence.h"
#include "runtime/base/error.h"

namespace moiety {
namespace {

bool has_dense_layers(const config::Model& model) {
  for (int layer = 0; layer < block_count(model); ++layer) {
    if (is_dense_layer(model, layer)) return true;
  }
  return false;
}

void check_lone_sublayers(const config::Model& model) {
  check_layers(model, model.only_mixer_layers(), "model.only_mixer_layers");
  check_layers(model, model.only_feed_forward_layers(), "model.only_feed_forward_layers");
  for (int layer = 0; layer < model.layers(); ++layer) {
    if (!has_mixer(model, layer) &&
        (is_recurrent(model, layer) || !has_feed_forward(model, layer))) {
      refuse("layer ", layer, " is in model.only_feed_forward_layers, and also in model.",
             is_recurrent(model, layer) ? "recurrence.layers" : "only_mixer_layers");
    }
  }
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
  if (experts.own_norms() &&
      (experts.shared_width() == 0 || model.norm().placement() == config::Norm::POST ||
       model.norm().shared()))
    refuse(
        "model.experts.own_norms needs shared experts, and a norm before each sublayer that it "
        "does not share");
  if (!router.has_renormalize()) router.set_renormalize(router.top_k() > 1);
  if (!router.has_selection_bias()) router.set_selection_bias(router.bias_rate() > 0);
  if (!router.selection_bias() && router.bias_rate() > 0) {
    if (router.has_bias_rate()) refuse("model.router.bias_rate needs model.router.selection_bias");
    router.set_bias_rate(0);
  }
  check_expert_sets(model);
  check_layers(model, model.dense().layers(), "model.dense.layers");
  if (!model.dense().has_width() && has_dense_layers(model)) {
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
  if (model.activation() != config::SILU && !has_dense_layers(model) && model.gated() &&
      model.experts().shared_width() == 0) {
    refuse(
        "model.activation is for dense layers and shared experts, and the model has neither. "
        "Routed experts have model.experts.activation");
  }
  const config::OutputHeads& heads = model.heads();
  if (model.mtp().layers() > 0 && !heads.language())
    refuse("multi-token prediction needs model.heads.language");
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
  resolve_recurrence(model);
  check_lone_sublayers(model);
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
  model.mutable_router()->clear_budget();

  model.mutable_heads()->clear_contrastive_temperature();
}

Heads cross_heads_of(const config::Model& model) {
  const config::CrossAttention& cross = model.cross_attention();
  return {cross.heads(), cross.heads(), cross.head_size()};
}

int block_count(const config::Model& model) { return model.layers() + model.mtp().layers(); }

bool has_mixer(const config::Model& model, int layer) {
  return !absl::c_linear_search(model.only_feed_forward_layers(), layer);
}

bool has_feed_forward(const config::Model& model, int layer) {
  return !absl::c_linear_search(model.only_mixer_layers(), layer);
}

bool is_dense_layer(const config::Model& model, int layer) {
  return has_feed_forward(model, layer) && !is_moe_layer(model, layer);
}

int64_t routed_width(const config::Model& model) {
  return model.experts().latent_width() > 0 ? model.experts().latent_width() : model.width();
}

bool is_moe_layer(const config::Model& model, int layer) {
  if (model.experts().count() == 0 || !has_feed_forward(model, layer)) return false;
  return layer < model.layers() ? !absl::c_linear_search(model.dense().layers(), layer)
                                : !model.mtp().dense();
}

int moe_layer_count(const config::Model& model) {
  int count = 0;
  for (int layer = 0; layer < block_count(model); ++layer)
    count += is_moe_layer(model, layer) ? 1 : 0;
  return count;
}

}  // namespace moiety
