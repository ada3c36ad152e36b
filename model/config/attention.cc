#include "model/config/attention.h"

#include <algorithm>

#include "absl/algorithm/container.h"
#include "google/protobuf/util/message_differencer.h"
#include "model/config/architecture.h"
#include "model/config/recurrence.h"
#include "runtime/base/error.h"

namespace moiety {
namespace {

using config::RopeScaling;

void resolve_rope_scaling(config::Model& model) {
  RopeScaling& scaling = *model.mutable_attention()->mutable_rope_scaling();
  const char* name = "model.attention.rope_scaling.";
  if (scaling.kind() == RopeScaling::NONE) {
    // An explicit NONE turns off the scaling that a Hugging Face model came with.
    if (scaling.has_factor() && !scaling.has_kind())
      refuse(name, "factor needs a ", name, "kind: YARN, LLAMA3 or LINEAR");
    model.mutable_attention()->clear_rope_scaling();
    return;
  }
  const std::string kind = concat(name, "kind=", RopeScaling::Kind_Name(scaling.kind()));
  if (!scaling.has_factor()) refuse(kind, " needs a ", name, "factor");
  if (scaling.kind() == RopeScaling::LINEAR) return;
  if (!scaling.has_original_length()) {
    if (!model.has_context_length()) refuse(kind, " needs a ", name, "original_length");
    scaling.set_original_length(model.context_length());
  }
  if (scaling.kind() == RopeScaling::YARN && model.attention().rope_theta() <= 1)
    refuse(kind, " needs a model.attention.rope_theta above 1");
  if (scaling.beta_fast() < scaling.beta_slow()) refuse(name, "beta_fast is below beta_slow");
  if (scaling.high_freq_factor() <= scaling.low_freq_factor())
    refuse(name, "high_freq_factor must be above low_freq_factor");
}

void resolve_latent(config::Model& model) {
  config::Attention& attention = *model.mutable_attention();
  if (!is_latent(model)) {
    if (attention.latent().query_rank() == 0 && !attention.latent().has_value_size()) return;
    refuse("model.attention.latent needs a model.attention.latent.kv_rank above 0");
  }
  for (const auto& [is_set, field] :
       {std::pair(attention.kv_heads() != attention.heads(), "kv_heads"),
        {attention.qk_norm() != config::Attention::NONE, "qk_norm"},
        {attention.sinks(), "sinks"},
        {!attention.rope(), "rope=false"},
        {attention.output_gate(), "output_gate"},
        {attention.value_norm(), "value_norm"},
        {!has_only_defaults(attention.full()), "full"},
        {attention.modality_bias(), "modality_bias"}}) {
    if (is_set) refuse("latent attention cannot have model.attention.", field);
  }
  if (!attention.has_rope_size())
    attention.set_rope_size(std::max(2, attention.head_size() / 4 * 2));
  if (attention.rope_size() >= attention.head_size()) {
    refuse("in latent attention, model.attention.rope_size (", attention.rope_size(),
           ") must be less than model.attention.head_size (", attention.head_size(), ")");
  }
  if (!attention.latent().has_value_size())
    attention.mutable_latent()->set_value_size(attention.head_size() - attention.rope_size());
}

void check_full_attention(const config::Attention& attention) {
  const config::FullAttention& full = attention.full();
  if (full.has_kv_heads() && attention.heads() % full.kv_heads() != 0) {
    refuse("model.attention.full.kv_heads (", full.kv_heads(),
           ") must divide model.attention.heads (", attention.heads(), ")");
  }
  if (full.has_head_size() &&
      (full.head_size() % 2 != 0 || attention.rope_size() > full.head_size()))
    refuse("model.attention.full.head_size must be even, and at least model.attention.rope_size");
}

void check_rope_size(const config::Model& model) {
  const config::Attention& attention = model.attention();
  if (!attention.rope()) return;
  if (rope_size_of(model) % 2 != 0) {
    refuse("model.attention.", attention.has_rope_size() ? "rope_size" : "head_size", " is ",
           rope_size_of(model), ", but RoPE needs it even");
  }
  if (rope_size_of(model) > attention.head_size()) {
    refuse("model.attention.rope_size (", attention.rope_size(),
           ") is more than model.attention.head_size (", attention.head_size(), ")");
  }
}

}  // namespace

bool has_only_defaults(const google::protobuf::Message& settings) {
  const auto* defaults =
      settings.GetReflection()->GetMessageFactory()->GetPrototype(settings.GetDescriptor());
  return google::protobuf::util::MessageDifferencer::Equivalent(settings, *defaults);
}

void check_layers(const config::Model& model,
                  const google::protobuf::RepeatedField<int32_t>& layers, const char* field) {
  for (const int layer : layers) {
    if (layer >= model.layers())
      refuse(field, " names layer ", layer, ", but the layers are 0 to ", model.layers() - 1);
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
  resolve_latent(model);
  check_full_attention(attention);
  check_rope_size(model);
  resolve_rope_scaling(model);
  if (attention.indexer().top_k() > 0 && attention.latent().query_rank() == 0)
    refuse("model.attention.indexer needs a model.attention.latent.query_rank above 0");
  check_layers(model, attention.full_layers(), "model.attention.full_layers");
  check_layers(model, attention.indexer().shared_layers(), "model.attention.indexer.shared_layers");
}

Heads heads_of(const config::Model& model) {
  const config::Attention& attention = model.attention();
  return {attention.heads(), attention.kv_heads(), attention.head_size(),
          is_latent(model) ? attention.latent().value_size() : attention.head_size()};
}

Heads heads_of(const config::Model& model, int layer) {
  Heads heads = heads_of(model);
  const config::FullAttention& full = model.attention().full();
  if (window_of(model, layer) > 0) return heads;
  if (full.has_kv_heads()) heads.keys = full.kv_heads();
  if (full.has_head_size()) heads.size = heads.value_size = full.head_size();
  return heads;
}

int64_t rope_size_of(const config::Model& model) {
  const config::Attention& attention = model.attention();
  return attention.has_rope_size() ? attention.rope_size() : attention.head_size();
}

int64_t window_of(const config::Model& model, int layer) {
  const config::Attention& attention = model.attention();
  const bool is_full =
      absl::c_linear_search(attention.full_layers(), std::min(layer, model.layers() - 1));
  return is_full ? 0 : attention.window();
}

bool has_indexer(const config::Model& model, int layer) {
  const config::Indexer& indexer = model.attention().indexer();
  return indexer.top_k() > 0 && !absl::c_linear_search(indexer.shared_layers(), layer);
}

std::optional<int> selecting_layer(const config::Model& model, int layer) {
  const auto is_global = [&](int each) {
    return has_mixer(model, each) && !is_recurrent(model, each) && window_of(model, each) == 0;
  };
  if (model.attention().indexer().top_k() == 0 || !is_global(layer)) return {};
  for (; layer >= 0; --layer) {
    if (is_global(layer) && has_indexer(model, layer)) return layer;
  }
  return {};
}

bool has_paired_indexer(const config::Model& model) {
  return model.has_family() ? model.family() == "glm_moe_dsa"
                            : !model.attention().indexer().shared_layers().empty();
}

}  // namespace moiety
