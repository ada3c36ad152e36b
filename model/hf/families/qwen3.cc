#include "model/hf/family.h"

moiety::HfFamily moiety::hf::qwen3() {
  return {
      .architecture = "Qwen3ForCausalLM",
      .settings = R"({
        "vocab_size": 151936, "hidden_size": 4096, "num_hidden_layers": 32, "rms_norm_eps": 1e-6,
        "num_attention_heads": 32, "num_key_value_heads": 32, "head_dim": 128,
        "attention_bias": false, "use_sliding_window": false, "sliding_window": 4096,
        "max_window_layers": 28, "layer_types": null, "intermediate_size": 22016,
        "max_position_embeddings": 32768})"_json,
      .fixed = "attention { qk_norm: PER_HEAD }",
      .published = {.settings = R"({"use_sliding_window": false, "attention_bias": false})"_json}};
}
