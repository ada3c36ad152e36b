#include "model/hf/family.h"

#include <algorithm>
#include <array>

namespace moiety {
namespace {

constexpr std::array kUsualTokenizers{TokenizerKind::kByteLevel, TokenizerKind::kSentencePiece};

constexpr std::array kFamilies{
    HfFamily{
        .name = "mixtral",
        .architecture = "MixtralForCausalLM",
        .settings = R"({
        "vocab_size": 32000, "hidden_size": 4096, "num_hidden_layers": 32, "rms_norm_eps": 1e-5,
        "num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": null, "rope_theta": 1e6,
        "sliding_window": null, "num_experts": 8, "num_experts_per_tok": 2,
        "moe_intermediate_size": 14336, "router_aux_loss_coef": null,
        "max_position_embeddings": 131072, "bos_token_id": 1, "eos_token_id": 2})",
        .fixed = R"({"norm_topk_prob": true, "use_sliding_window": true})",
        .spellings = R"({"num_experts": "num_local_experts",
                              "moe_intermediate_size": "intermediate_size"})",
        .names = {.moe = "block_sparse_moe", .gate = "w1", .up = "w3", .down = "w2"},
        .published = {.settings = R"({"sliding_window": null})", .tokenizers = kUsualTokenizers}},

    HfFamily{.name = "qwen3_moe",
             .architecture = "Qwen3MoeForCausalLM",
             .settings = R"({
        "vocab_size": 151936, "hidden_size": 2048, "num_hidden_layers": 24, "rms_norm_eps": 1e-6,
        "num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": null,
        "attention_bias": false, "use_sliding_window": false, "sliding_window": 4096,
        "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768,
        "norm_topk_prob": false, "intermediate_size": 6144, "decoder_sparse_step": 1,
        "mlp_only_layers": [], "router_aux_loss_coef": null, "max_position_embeddings": 32768})",
             .qk_norm = config::Attention::PER_HEAD,
             .published = {.settings = R"({
        "norm_topk_prob": true, "attention_bias": false, "use_sliding_window": false,
        "mlp_only_layers": []})"}},

    HfFamily{.name = "olmoe",
             .architecture = "OlmoeForCausalLM",
             .settings = R"({
        "vocab_size": 50304, "hidden_size": 2048, "num_hidden_layers": 16, "rms_norm_eps": 1e-5,
        "num_attention_heads": 16, "attention_bias": false, "num_experts": 64,
        "num_experts_per_tok": 8, "moe_intermediate_size": 2048, "norm_topk_prob": false,
        "router_aux_loss_coef": null, "max_position_embeddings": 4096, "eos_token_id": 50279,
        "pad_token_id": 1})",
             .spellings = R"({"moe_intermediate_size": "intermediate_size"})",
             .qk_norm = config::Attention::ALL_HEADS,
             .published = {.settings = R"({
        "norm_topk_prob": false, "attention_bias": false, "num_key_value_heads": null,
        "rms_norm_eps": 1e-5})",
                           .ties_embeddings = false}},

    HfFamily{.name = "qwen2_moe",
             .architecture = "Qwen2MoeForCausalLM",
             .settings = R"({
        "vocab_size": 151936, "hidden_size": 2048, "num_hidden_layers": 24, "rms_norm_eps": 1e-6,
        "num_attention_heads": 16, "num_key_value_heads": 16, "head_dim": null, "qkv_bias": true,
        "use_sliding_window": false, "sliding_window": 4096, "max_window_layers": 28,
        "layer_types": null, "num_experts": 60, "num_experts_per_tok": 4,
        "moe_intermediate_size": 1408, "shared_expert_intermediate_size": 5632,
        "norm_topk_prob": false, "intermediate_size": 5632, "decoder_sparse_step": 1,
        "mlp_only_layers": [], "router_aux_loss_coef": null, "max_position_embeddings": 32768})",
             .alternates_windows = true,
             .names = {.always_has_shared = true, .always_has_shared_gate = true},
             .published = {.settings = R"({
        "norm_topk_prob": false, "qkv_bias": true, "use_sliding_window": false, "head_dim": null,
        "mlp_only_layers": []})",
                           .limit =
                               [](const config::Model& model) {
                                 return model.experts().shared_width() == 0
                                            ? "model.experts.shared_width=0"
                                            : nullptr;
                               },
                           .ties_embeddings = false}},

    HfFamily{.name = "ernie4_5_moe",
             .architecture = "Ernie4_5_MoeForCausalLM",
             .settings = R"({
        "vocab_size": 103424, "hidden_size": 2560, "num_hidden_layers": 28, "rms_norm_eps": 1e-5,
        "num_attention_heads": 20, "num_key_value_heads": 4, "head_dim": null, "rope_theta": 5e5,
        "tie_word_embeddings": true, "num_experts": 64, "num_experts_per_tok": 6,
        "moe_intermediate_size": 1536, "n_shared_experts": 2, "moe_norm_min": 1e-12,
        "intermediate_size": 12288, "first_k_dense_replace": 1, "moe_layer_end_index": -1,
        "decoder_sparse_step": 1, "router_aux_loss_coef": null, "max_position_embeddings": 131072,
        "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0})",
             .spellings = R"({"num_experts": "moe_num_experts", "num_experts_per_tok": "moe_k",
                              "n_shared_experts": "moe_num_shared_experts",
                              "first_k_dense_replace": "moe_layer_start_index",
                              "decoder_sparse_step": "moe_layer_interval"})",
             .interleaves_rope = true,
             .names = {.shared = "shared_experts",
                       .selection_bias = "moe_statics.e_score_correction_bias",
                       .bias_is_a_row = true},
             .published = {.settings = R"({
        "moe_norm_min": 1e-12, "decoder_sparse_step": 1, "moe_layer_end_index": -1})",
                           .derives_shared_width = true,
                           .tokenizers = {TokenizerKind::kSentencePiece}}},

    HfFamily{.name = "minimax_m2",
             .architecture = "MiniMaxM2ForCausalLM",
             .settings = R"({
        "vocab_size": 200064, "hidden_size": 3072, "num_hidden_layers": 62, "rms_norm_eps": 1e-6,
        "num_attention_heads": 48, "num_key_value_heads": 8, "head_dim": 128, "rotary_dim": null,
        "rope_theta": 5e6, "num_experts": 256, "num_experts_per_tok": 8,
        "moe_intermediate_size": 1536, "router_aux_loss_coef": null,
        "max_position_embeddings": 196608, "bos_token_id": 200034, "eos_token_id": 200020})",
             .fixed = R"({"norm_topk_prob": true})",
             .spellings = R"({"num_experts": "num_local_experts",
                              "moe_intermediate_size": "intermediate_size"})",
             .qk_norm = config::Attention::ALL_HEADS,
             .scoring = config::Router::SIGMOID,
             .names = {.moe = "block_sparse_moe",
                       .gate = "w1",
                       .up = "w3",
                       .down = "w2",
                       .selection_bias = "e_score_correction_bias"},
             .published = {.extra_keys = R"({
        "scoring_func": "sigmoid", "use_routing_bias": true, "use_qk_norm": true,
        "qk_norm_type": "per_layer"})",
                           .ties_embeddings = false}},

    HfFamily{
        .name = "glm4_moe",
        .architecture = "Glm4MoeForCausalLM",
        .settings = R"({
        "vocab_size": 151552, "hidden_size": 4096, "num_hidden_layers": 46, "rms_norm_eps": 1e-5,
        "num_attention_heads": 96, "num_key_value_heads": 8, "head_dim": null, "qkv_bias": false,
        "use_qk_norm": false, "partial_rotary_factor": 0.5, "num_experts": 128,
        "num_experts_per_tok": 8, "moe_intermediate_size": 1408, "n_shared_experts": 1,
        "norm_topk_prob": true, "n_group": 1, "topk_group": 1, "routed_scaling_factor": 1.0,
        "intermediate_size": 10944, "first_k_dense_replace": 1, "num_nextn_predict_layers": 1,
        "max_position_embeddings": 131072})",
        .spellings = R"({"num_experts": "n_routed_experts", "qkv_bias": "attention_bias"})",
        .scoring = config::Router::SIGMOID,
        .names = {.shared = "shared_experts",
                  .selection_bias = "gate.e_score_correction_bias",
                  .always_has_shared = true},
        .limit =
            [](const config::Model& model) {
              return model.experts().count() < 2 ? "model.experts.count" : nullptr;
            },
        // The published models rotate half of each head. The converter also needs their tokenizer.
        .published = {.limit = [](const config::Model&) { return "RoPE over whole heads"; },
                      .ties_embeddings = false}},

    HfFamily{.name = "llama",
             .architecture = "LlamaForCausalLM",
             .settings = R"({
        "vocab_size": 32000, "hidden_size": 4096, "num_hidden_layers": 32, "rms_norm_eps": 1e-6,
        "num_attention_heads": 32, "head_dim": null, "attention_bias": false,
        "intermediate_size": 11008, "max_position_embeddings": 2048, "bos_token_id": 1,
        "eos_token_id": 2})",
             .has_experts = false,
             .limit =
                 [](const config::Model& model) {
                   return model.width() % model.attention().heads() != 0 ? "model.attention.heads"
                                                                         : nullptr;
                 },
             .published = {.tokenizers = kUsualTokenizers}},

    HfFamily{.name = "qwen2",
             .architecture = "Qwen2ForCausalLM",
             .settings = R"({
        "vocab_size": 151936, "hidden_size": 4096, "num_hidden_layers": 32, "rms_norm_eps": 1e-6,
        "num_attention_heads": 32, "num_key_value_heads": 32, "head_dim": null,
        "use_sliding_window": false, "sliding_window": 4096, "max_window_layers": 28,
        "layer_types": null, "intermediate_size": 22016, "max_position_embeddings": 32768})",
             .fixed = R"({"qkv_bias": true})",
             .has_experts = false,
             .published = {.settings = R"({"use_sliding_window": false, "head_dim": null})"}},

    HfFamily{
        .name = "qwen3",
        .architecture = "Qwen3ForCausalLM",
        .settings = R"({
        "vocab_size": 151936, "hidden_size": 4096, "num_hidden_layers": 32, "rms_norm_eps": 1e-6,
        "num_attention_heads": 32, "num_key_value_heads": 32, "head_dim": 128,
        "attention_bias": false, "use_sliding_window": false, "sliding_window": 4096,
        "max_window_layers": 28, "layer_types": null, "intermediate_size": 22016,
        "max_position_embeddings": 32768})",
        .has_experts = false,
        .qk_norm = config::Attention::PER_HEAD,
        .published = {.settings = R"({"use_sliding_window": false, "attention_bias": false})"}}};

}  // namespace

std::span<const HfFamily> hf_families() { return kFamilies; }

const HfFamily* find_hf_family(std::string_view name) {
  const auto* family = std::ranges::find(kFamilies, name, &HfFamily::name);
  return family == kFamilies.end() ? nullptr : family;
}

}  // namespace moiety
