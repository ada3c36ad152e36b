#include <set>

#include "absl/strings/str_split.h"
#include "model/config/architecture.h"
#include "model/decoder/decoder.h"
#include "model/hf/family.h"

namespace moiety {
namespace {

// As most families name their tensors. transformers 5 can also save other families' in this way.
const std::vector<HfName> kUsualNames{{"embedding", "model.embed_tokens.weight"},
                                      {"attention_norm", "input_layernorm.weight"},
                                      {"recurrence_norm", "input_layernorm.weight"},
                                      {"attention.qkv*:q", "self_attn.q_proj.*"},
                                      {"attention.qkv*:k", "self_attn.k_proj.*"},
                                      {"attention.qkv*:v", "self_attn.v_proj.*"},
                                      {"attention.query_norm", "self_attn.q_norm.weight"},
                                      {"attention.key_norm", "self_attn.k_norm.weight"},
                                      {"attention.output*", "self_attn.o_proj.*"},
                                      {"feed_forward_norm", "post_attention_layernorm.weight"},
                                      {"dense.up:gate", "mlp.gate_proj.weight"},
                                      {"dense.up:up", "mlp.up_proj.weight"},
                                      {"dense.down", "mlp.down_proj.weight"},
                                      {"router.weight", "mlp.gate.weight"},
                                      {"experts.up:gate", "mlp.experts.#.gate_proj.weight"},
                                      {"experts.up:up", "mlp.experts.#.up_proj.weight"},
                                      {"experts.down", "mlp.experts.#.down_proj.weight"},
                                      {"experts.up", "mlp.experts.gate_up_proj"},
                                      {"experts.down", "mlp.experts.down_proj"},
                                      {"shared.up:gate", "mlp.shared_experts.gate_proj.weight"},
                                      {"shared.up:up", "mlp.shared_experts.up_proj.weight"},
                                      {"shared.down", "mlp.shared_experts.down_proj.weight"},
                                      {"shared.gate", "mlp.shared_expert_gate.weight"},
                                      {"mtp.embedding_norm", "enorm.weight"},
                                      {"mtp.hidden_norm", "hnorm.weight"},
                                      {"mtp.projection", "eh_proj.weight"},
                                      {"mtp.final_norm", "shared_head.norm.weight"},
                                      {"final_norm", "model.norm.weight"},
                                      {"head", "lm_head.weight"}};

// What a user's settings can add to a pretrained model whose family has no name for it.
constexpr const char* kAdditions =
    "router.selection_bias image.* audio.* cross_attention.* heads.* *.beta *.mixture "
    "*.modality_bias *_norm_bias *_norm_offsets *_output_norm attention.sinks router.logit_bias "
    "experts.*_bias attention.indexer.* router.expert_scales scale";

// Declares an MoE layer with all that is optional. Shared experts that it lacks have no width.
void declare_fullest_moe(const config::Model& model, const Scope& scope) {
  MoeSpec spec = moe_spec(model);
  spec.router.selection_bias = spec.shared_gate = true;
  if (!spec.shared)
    spec.shared = {.width = model.width(), .inner_width = 0, .gated = model.gated()};
  const Moe moe(spec, scope);
}

// The table names an MTP layer's tensors as it does any layer's.
void place_if_mtp(const config::Model& model, const HfFamily& family, HfPiece& piece) {
  for (int layer = 0; layer < model.mtp().layers(); ++layer) {
    const std::string prefix = concat("layers.", model.layers() + layer, ".");
    if (!piece.key.starts_with(prefix)) continue;
    piece.mtp_layer = layer;
    for (HfTensor& tensor : piece.tensors) {
      if (family.mtp.only_carried) tensor.name.clear();
      if (tensor.name.empty()) continue;
      const std::string usual = tensor.name.substr(tensor.name.find(prefix) + prefix.size());
      tensor.name = family.mtp.name_of(model.layers(), layer, usual);
    }
  }
}

void add_stored_names(const HfFamily& family, HfPiece& piece) {
  const std::string usual = "model.";
  if (family.stored_prefix == usual) return;
  std::vector<HfTensor> stored = piece.tensors;
  for (HfTensor& tensor : stored) {
    if (tensor.name.starts_with(usual)) tensor.name.replace(0, usual.size(), family.stored_prefix);
  }
  piece.tensors.insert(piece.tensors.begin(), stored.begin(), stored.end());
}

}  // namespace

std::vector<HfPiece> hf_pieces(const config::Model& model, const HfFamily& family) {
  HfNames names{"model.layers.", family.tensors};
  names.rows.insert(names.rows.end(), kUsualNames.begin(), kUsualNames.end());
  for (const auto glob : absl::StrSplit(kAdditions, ' ')) names.rows.push_back({std::string(glob)});

  ModelOutline outline(model);
  const size_t own = outline.parameters.all().size();
  for (int layer = 0; layer < block_count(model); ++layer) {
    if (is_moe_layer(model, layer))
      declare_fullest_moe(model, Scope(outline.parameters, 0).within(concat("layers.", layer)));
  }
  std::vector<HfPiece> pieces;
  std::set<std::string> seen;
  for (const Parameter& parameter : outline.parameters.all()) {
    const auto is_it = [&](const std::string& name) { return parameter.name.ends_with(name); };
    const bool is_wanted = parameter.index < own || std::ranges::any_of(family.always_has, is_it);
    if (!is_wanted || !seen.insert(parameter.name).second) continue;
    for (HfPiece& piece : names.pieces_of(parameter, model)) {
      place_if_mtp(model, family, piece);
      add_stored_names(family, piece);
      pieces.emplace_back(std::move(piece)).is_placeholder = parameter.index >= own;
    }
  }
  return pieces;
}

}  // namespace moiety
