#include "model/hf/family.h"

moiety::HfFamily moiety::hf::olmoe() {
  return {.architecture = "OlmoeForCausalLM",
          .settings = R"({
        "vocab_size": 50304, "hidden_size": 2048, "num_hidden_layers": 16, "rms_norm_eps": 1e-5,
        "num_attention_heads": 16, "attention_bias": false, "num_experts": 64,
        "num_experts_per_tok": 8, "moe_intermediate_size": 2048, "norm_topk_prob": false,
        "router_aux_loss_coef": null, "max_position_embeddings": 4096, "eos_token_id": 50279,
        "pad_token_id": 1})"_json,
          .spellings = {{{"moe_intermediate_size", "intermediate_size"}}},
          .fixed = "attention { qk_norm: ALL_HEADS }",
          .published = {.settings = R"({
        "norm_topk_prob": false, "attention_bias": false, "num_key_value_heads": null,
        "rms_norm_eps": 1e-5})"_json,
                        .ties_embeddings = false}};
}
