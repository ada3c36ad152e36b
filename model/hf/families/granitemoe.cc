#include "model/hf/family.h"

moiety::HfFamily moiety::hf::granitemoe() {
  return {.architecture = "GraniteMoeForCausalLM",
          .settings = R"({
        "vocab_size": 32000, "hidden_size": 4096, "num_hidden_layers": 32, "rms_norm_eps": 1e-6,
        "num_attention_heads": 32, "head_dim": null, "attention_bias": false, "num_experts": 8,
        "num_experts_per_tok": 2, "moe_intermediate_size": 11008, "embedding_multiplier": 1.0,
        "residual_multiplier": 1.0, "attention_multiplier": 1.0, "logits_scaling": 1.0,
        "router_aux_loss_coef": null, "max_position_embeddings": 2048, "bos_token_id": 1,
        "eos_token_id": 2})"_json,
          .spellings = mixtral().spellings,
          .fields = {{"embedding_multiplier", "embedding_scale"},
                     {"residual_multiplier", "residual_scale"},
                     {"attention_multiplier", "attention.scale"},
                     {"logits_scaling", "logit_divisor"}},
          .fixed = "router { renormalize: true }",
          // As published, and then as transformers 5 has them in memory.
          .tensors = {{"router.weight", "block_sparse_moe.router.layer.weight"},
                      {"experts.up", "block_sparse_moe.input_linear.weight"},
                      {"experts.down", "block_sparse_moe.output_linear.weight"},
                      {"router.weight", "block_sparse_moe.router.weight"},
                      {"experts.up", "block_sparse_moe.experts.gate_up_proj"},
                      {"experts.down", "block_sparse_moe.experts.down_proj"}},
          .published = {.settings = R"({"head_dim": null, "attention_bias": false})"_json,
                        .tokenizers = mixtral().published.tokenizers}};
}
