#include "model/hf/family.h"

moiety::HfFamily moiety::hf::qwen3_moe() {
  return {.architecture = "Qwen3MoeForCausalLM",
          .settings = R"({
        "vocab_size": 151936, "hidden_size": 2048, "num_hidden_layers": 24, "rms_norm_eps": 1e-6,
        "num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": null,
        "attention_bias": false, "use_sliding_window": false, "sliding_window": 4096,
        "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768,
        "norm_topk_prob": false, "intermediate_size": 6144, "decoder_sparse_step": 1,
        "mlp_only_layers": [], "router_aux_loss_coef": null,
        "max_position_embeddings": 32768})"_json,
          .fixed = "attention { qk_norm: PER_HEAD }",
          .published = {.settings = R"({
        "norm_topk_prob": true, "attention_bias": false, "use_sliding_window": false,
        "mlp_only_layers": []})"_json}};
}
