// The Hugging Face model families that moiety reads and writes, as a table.
#pragma once

#include <array>
#include <span>
#include <string_view>

#include "model/config/architecture.pb.h"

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

// As llama.cpp's converter tells them apart.
enum class TokenizerKind : uint8_t { kUnknown, kByteLevel, kSentencePiece };

// llama.cpp and vLLM implement a family as it was published, which is less than transformers does.
struct HfPublished {
  // The settings that one of them takes for granted. Null stands for the default that follows from
  // other settings.
  const char* settings = "{}";
  // Names anything else in a model that one of them cannot run, or gives null.
  const char* (*limit)(const config::Model&) = nullptr;
  // Keys of config.json that only they read.
  const char* extra_keys = "{}";
  // Whether llama.cpp takes the shared experts' width to be the dense width over the KV heads.
  bool derives_shared_width = false;
  bool ties_embeddings = true;
  // Those that llama.cpp's converter reads for the family.
  std::array<TokenizerKind, 2> tokenizers{TokenizerKind::kByteLevel};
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
  HfPublished published = {};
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
