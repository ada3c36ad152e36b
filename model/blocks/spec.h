// From settings to what each layer is made of. A new kind of layer is a Module, an alternative in
// ModuleSpec, and the lines in spec.cc that choose it.
#pragma once

#include <variant>

#include "model/config/media_shape.h"
#include "model/mixers/cross_attention.h"
#include "model/mixers/latent_attention.h"
#include "model/mixers/recurrence.h"
#include "model/mixers/self_attention.h"
#include "model/moe/moe.h"
#include "model/nn/norm.h"

namespace moiety {

using ModuleSpec = std::variant<SelfAttentionSpec, LatentAttentionSpec, CrossAttentionSpec,
                                RecurrenceSpec, MlpSpec, MoeSpec>;

// A module, and how it joins the residual stream.
struct SublayerSpec {
  std::string scope;        // of the module's parameters
  std::string norm_prefix;  // of its norms'
  ModuleSpec module;
  NormSpec norm;
  config::Norm::Placement placement = config::Norm::PRE;
  bool shares_norm = false;  // between the two sides of a sandwich
  double output_scale = 1;
  double dropout = 0;
  int dropout_site = 0;        // 0 or 1, so that a layer's two sublayers drop different elements
  bool norms_input = true;     // false if the module does that itself
  bool layer_scale = false;    // whether a learned vector multiplies the output, as in DINOv2
  bool scales_stream = false;  // whether a stored number then multiplies the residual stream

  bool operator==(const SublayerSpec&) const = default;
};

struct BlockSpec {
  std::vector<SublayerSpec> sublayers;
  bool shows_output = false;  // to ForwardHooks::on_activations

  bool operator==(const BlockSpec&) const = default;
};

// These take a resolved architecture.
NormSpec decoder_norm(const config::Model& model);
MoeSpec moe_spec(const config::Model& model);
BlockSpec decoder_block(const config::Model& model, int layer);
// A pre-norm block in which all rows of an item see each other.
BlockSpec encoder_block(const MediaShape& shape);
// What makes that a block of learned queries, as in BLIP-2's Q-Former.
SublayerSpec query_cross_attention(const MediaShape& shape);

}  // namespace moiety
