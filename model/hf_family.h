// The Hugging Face model families that moiety reads and writes, as a table.
#pragma once

#include <span>
#include <string_view>

#include "model/architecture.pb.h"

namespace moiety {

// Tensor names below "model.layers.N.".
struct HfNames {
  const char* moe = "mlp";
  const char* gate = "gate_proj";
  const char* up = "up_proj";
  const char* down = "down_proj";
  const char* shared = "shared_expert";
  const char* selection_bias = nullptr;  // null if the family cannot store one
  bool bias_is_a_row = false;
  // Whether these exist even in a model that has no shared experts.
  bool always_has_shared = false;
  bool always_has_shared_gate = false;
};

// Settings are JSON objects, with the keys that most families use.
struct HfFamily {
  std::string_view name;
  const char* architecture;
  // The keys that transformers reads for this family, with their defaults there.
  const char* settings;
  // What its code does whatever the config says.
  const char* fixed = "{}";
  // The keys that it calls something else.
  const char* spellings = "{}";
  bool has_experts = true;
  config::Attention::QkNorm qk_norm = config::Attention::NONE;
  config::Router::Scoring scoring = config::Router::SOFTMAX;
  // Whether RoPE pairs neighbouring elements of a head, where ours pairs its two halves.
  bool interleaves_rope = false;
  // Without `layer_types`: windows on even layers below `max_window_layers`, not on all from it.
  bool alternates_windows = false;
  HfNames names = {};
  // Names a field whose value the family's code cannot run with, or gives null.
  const char* (*limit)(const config::Model&) = nullptr;
};

// What every family reads, beside its own `settings`.
inline constexpr const char* kHfCommonSettings = R"({
  "hidden_act": "silu", "initializer_range": 0.02, "tie_word_embeddings": false, "rope_theta": 1e4,
  "num_key_value_heads": null, "max_position_embeddings": null, "bos_token_id": null,
  "eos_token_id": null, "pad_token_id": null})";

// In the order in which export tries them.
std::span<const HfFamily> hf_families();
// Null if there is none of that name.
const HfFamily* find_hf_family(std::string_view name);

}  // namespace moiety
