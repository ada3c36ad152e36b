#include "model/hf/family.h"

moiety::HfFamily moiety::hf::qwen2_moe() {
  const auto gate_shared_experts = [](const HfSettings&, config::Model& model) {
    model.mutable_experts()->set_shared_gate(model.experts().shared_width() > 0);
  };
  const auto needs_shared_experts = [](const config::Model& model) -> std::string {
    return model.experts().shared_width() == 0 ? "model.experts.shared_width=0" : "";
  };
  return {.architecture = "Qwen2MoeForCausalLM",
          .settings = R"({
        "vocab_size": 151936, "hidden_size": 2048, "num_hidden_layers": 24, "rms_norm_eps": 1e-6,
        "num_attention_heads": 16, "num_key_value_heads": 16, "head_dim": null, "qkv_bias": true,
        "use_sliding_window": false, "sliding_window": 4096, "max_window_layers": 28,
        "layer_types": null, "num_experts": 60, "num_experts_per_tok": 4,
        "moe_intermediate_size": 1408, "shared_expert_intermediate_size": 5632,
        "norm_topk_prob": false, "intermediate_size": 5632, "decoder_sparse_step": 1,
        "mlp_only_layers": [], "router_aux_loss_coef": null,
        "max_position_embeddings": 32768})"_json,
          .read = gate_shared_experts,
          .slides = [](int layer, int boundary) { return layer % 2 == 0 && layer < boundary; },
          .tensors = {{"shared.up:gate", "mlp.shared_expert.gate_proj.weight"},
                      {"shared.up:up", "mlp.shared_expert.up_proj.weight"},
                      {"shared.down", "mlp.shared_expert.down_proj.weight"}},
          .always_has = {"shared.up", "shared.down", "shared.gate"},
          .published = {.settings = R"({
        "norm_topk_prob": false, "qkv_bias": true, "use_sliding_window": false, "head_dim": null,
        "mlp_only_layers": []})"_json,
                        .limit = needs_shared_experts,
                        .ties_embeddings = false}};
}
