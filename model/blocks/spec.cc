#include "model/blocks/spec.h"

#include "model/config/architecture.h"
#include "model/config/expert_sets.h"
#include "model/config/recurrence.h"

namespace moiety {
namespace {

Bias bias_if(bool has_one) { return has_one ? Bias::kSuffix : Bias::kNone; }

RopeSpec rope_of(const config::Model& model, int layer) {
  const config::Attention& settings = model.attention();
  const config::FullAttention& own =
      window_of(model, layer) == 0 ? settings.full() : config::FullAttention::default_instance();
  const int64_t size =
      settings.has_rope_size() ? settings.rope_size() : heads_of(model, layer).size;
  RopeSpec rope = rope_spec(size, own.has_rope_theta() ? own.rope_theta() : settings.rope_theta(),
                            settings.rope_scaling());
  const auto turning = static_cast<int64_t>(own.turning_share() * real(size) / 2);
  std::fill(rope.frequencies.begin() + turning, rope.frequencies.end(), 0);
  return rope;
}

RecurrenceSpec recurrence_spec(const config::Model& model) {
  const config::Recurrence& own = model.recurrence();
  return {.width = model.width(),
          .heads = {own.key_heads(), own.heads(), own.key_size(), own.head_size()},
          .delta_rule = own.kind() == config::Recurrence::DELTA_NET,
          .taps = own.taps(),
          .convolution_bias = own.convolution_bias(),
          .bias = bias_if(own.bias()),
          .epsilon = static_cast<float>(model.norm_epsilon()),
          .least_step = static_cast<float>(own.least_step()),
          .most_step = own.has_most_step() ? static_cast<float>(own.most_step()) : INFINITY};
}

ModuleSpec attention_spec(const config::Model& model, int layer) {
  const config::Attention& settings = model.attention();
  const Heads heads = heads_of(model, layer);
  const float scale =
      settings.has_scale() ? static_cast<float>(settings.scale()) : ops::softmax_scale(heads.size);
  if (!is_latent(model)) {
    return SelfAttentionSpec{
        .width = model.width(),
        .heads = heads,
        .scale = scale,
        .window = window_of(model, layer),
        .rope = settings.rope() ? std::optional(rope_of(model, layer)) : std::nullopt,
        .qk_norm = settings.qk_norm(),
        .epsilon = model.norm_epsilon(),
        .qkv_bias = bias_if(settings.qkv_bias()),
        .output_bias = bias_if(settings.output_bias()),
        .modality_bias = settings.modality_bias(),
        .sinks = settings.sinks(),
        .zero_centered = model.norm().zero_centered(),
        .output_gate = settings.output_gate(),
        .value_norm = settings.value_norm(),
        .values_from_keys = window_of(model, layer) == 0 && settings.full().values_from_keys()};
  }
  const double magnitude =
      yarn_magnitude(settings.rope_scaling(), settings.rope_scaling().mscale_all_dim());
  const config::Indexer& indexer = settings.indexer();
  const std::optional<int> source = selecting_layer(model, layer);
  std::optional<IndexerSpec> own;
  if (has_indexer(model, layer))
    own = {indexer.heads(), indexer.head_size(), has_paired_indexer(model),
           source && indexer.learns()};
  return LatentAttentionSpec{
      .width = model.width(),
      .heads = heads,
      .kv_rank = settings.latent().kv_rank(),
      .query_rank = settings.latent().query_rank(),
      .scale = settings.has_scale() ? scale : static_cast<float>(scale * magnitude * magnitude),
      .window = window_of(model, layer),
      .rope = rope_of(model, layer),
      .latent_bias = bias_if(settings.qkv_bias()),
      .output_bias = bias_if(settings.output_bias()),
      .top_k = source ? indexer.top_k() : 0,
      .indexer = own};
}

MlpSpec mlp_spec(const config::Model& model, int64_t width, int64_t inner_width,
                 config::Activation activation) {
  return {.width = width,
          .inner_width = inner_width,
          .activation = activation,
          .gated = model.gated(),
          .swiglu_limit = static_cast<float>(model.swiglu_limit()),
          .swiglu_alpha = static_cast<float>(model.swiglu_alpha())};
}

SublayerSpec cross_sublayer(const config::Model& model, const NormSpec& norm, const Heads& heads,
                            std::optional<double> gate) {
  const float scale =
      ops::softmax_scale(heads.size, static_cast<float>(model.cross_attention().temperature()));
  return {"cross_attention", "cross_attention.", CrossAttentionSpec{norm.width, heads, scale, gate},
          norm};
}

}  // namespace

NormSpec decoder_norm(const config::Model& model) {
  return {.width = model.width(),
          .epsilon = model.norm_epsilon(),
          .has_bias = model.norm().kind() == config::Norm::LAYER,
          .modality_offsets = model.norm().modality_offsets(),
          .zero_centered = model.norm().zero_centered()};
}

MoeSpec moe_spec(const config::Model& model) {
  const config::Router& router = model.router();
  const config::Experts& experts = model.experts();
  MoeSpec spec{
      .width = model.width(),
      .router = {.experts = experts.count(),
                 .identity = experts.identity(),
                 .top_k = router.top_k(),
                 .budget = experts_per_token(model),
                 .by_sigmoid = router.scoring() == config::Router::SIGMOID,
                 .renormalize = router.renormalize(),
                 .groups = router.groups(),
                 .top_groups = router.has_top_groups() ? router.top_groups() : router.groups(),
                 .groups_by_best = router.group_score() == config::Router::BEST,
                 .gate_scale = router.gate_scale(),
                 .logit_bias = router.logit_bias(),
                 .selection_bias = router.selection_bias(),
                 .bias_rate = router.bias_rate(),
                 .capacity_factor = router.capacity_factor(),
                 .expert_scales = router.expert_scales(),
                 .by_modality = experts_by_modality(model),
                 .balanced_sets = expert_sets(model)},
      .expert = mlp_spec(model, routed_width(model), experts.width(), experts.activation()),
      .shared_gate = experts.shared_gate(),
      .latent = experts.latent_width() > 0};
  if (experts.own_norms()) spec.own_norms = decoder_norm(model);
  spec.expert.gated = experts.gated();
  spec.expert.bias = bias_if(experts.bias());
  spec.expert.modalities = 1;  // a token's modality does not travel with it
  if (experts.shared_width() > 0)
    spec.shared = mlp_spec(model, model.width(), experts.shared_width(), model.activation());
  return spec;
}

BlockSpec decoder_block(const config::Model& model, int layer) {
  const auto sublayer = [&](const char* scope, const char* norm_prefix, ModuleSpec module,
                            int site) {
    return SublayerSpec{.scope = scope,
                        .norm_prefix = norm_prefix,
                        .module = std::move(module),
                        .norm = decoder_norm(model),
                        .placement = model.norm().placement(),
                        .shares_norm = model.norm().shared(),
                        .output_scale = model.residual_scale(),
                        .dropout = model.dropout(),
                        .dropout_site = site};
  };
  std::vector<SublayerSpec> sublayers;
  if (has_gated_fusion(model) && layer % model.cross_attention().every() == 0) {
    sublayers.push_back(cross_sublayer(model, decoder_norm(model), cross_heads_of(model),
                                       model.cross_attention().initial_gate()));
  }
  if (is_recurrent(model, layer)) {
    sublayers.push_back(sublayer("recurrence", "recurrence_", recurrence_spec(model), 0));
  } else if (has_mixer(model, layer)) {
    sublayers.push_back(sublayer("attention", "attention_", attention_spec(model, layer), 0));
  }
  if (is_moe_layer(model, layer)) {
    sublayers.push_back(sublayer("", "feed_forward_", moe_spec(model), 1));
    sublayers.back().norms_input = !model.experts().own_norms();
  } else if (has_feed_forward(model, layer)) {
    sublayers.push_back(
        sublayer("dense", "feed_forward_",
                 mlp_spec(model, model.width(), model.dense().width(), model.activation()), 1));
  }
  sublayers.back().scales_stream = model.layer_scales();
  return {.sublayers = std::move(sublayers), .shows_output = true};
}

BlockSpec encoder_block(const MediaShape& shape) {
  const config::Encoder& settings = shape.encoder();
  const NormSpec norm{shape.width(), settings.norm_epsilon()};
  const SelfAttentionSpec attention{.width = shape.width(),
                                    .heads = shape.heads(),
                                    .scale = ops::softmax_scale(shape.heads().size),
                                    .causal = false,
                                    .qkv_bias = Bias::kNested,
                                    .output_bias = Bias::kNested};
  MlpSpec mlp =
      mlp_spec(shape.model(), shape.width(), settings.inner_width(), settings.activation());
  mlp.gated = false;
  mlp.bias = Bias::kNested;
  mlp.modalities = 1;
  std::vector<SublayerSpec> sublayers;
  sublayers.push_back({.scope = "attention",
                       .norm_prefix = "attention_",
                       .module = attention,
                       .norm = norm,
                       .dropout = settings.dropout()});
  sublayers.push_back({.scope = "dense",
                       .norm_prefix = "feed_forward_",
                       .module = mlp,
                       .norm = norm,
                       .dropout = settings.dropout(),
                       .dropout_site = 1});
  for (SublayerSpec& each : sublayers) each.layer_scale = settings.family() == "dinov2";
  return {std::move(sublayers)};
}

SublayerSpec query_cross_attention(const MediaShape& shape) {
  return cross_sublayer(shape.model(), {shape.width(), shape.encoder().norm_epsilon()},
                        shape.heads(), std::nullopt);
}

}  // namespace moiety
