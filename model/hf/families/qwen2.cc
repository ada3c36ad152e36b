#include "model/hf/family.h"

moiety::HfFamily moiety::hf::qwen2() {
  return {.architecture = "Qwen2ForCausalLM",
          .settings = R"({
        "vocab_size": 151936, "hidden_size": 4096, "num_hidden_layers": 32, "rms_norm_eps": 1e-6,
        "num_attention_heads": 32, "num_key_value_heads": 32, "head_dim": null,
        "use_sliding_window": false, "sliding_window": 4096, "max_window_layers": 28,
        "layer_types": null, "intermediate_size": 22016, "max_position_embeddings": 32768})"_json,
          .fixed = "attention { qkv_bias: true }",
          .published = {.settings = R"({"use_sliding_window": false, "head_dim": null})"_json}};
}
