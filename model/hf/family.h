// The Hugging Face model families that moiety reads and writes. Each is one file in families/.
#pragma once

#include <cmath>
#include <span>

#include "model/config/architecture.pb.h"
#include "model/hf/settings.h"
#include "model/hf/tensors.h"

// In the order in which export tries them.
#define MOIETY_HF_FAMILIES(FAMILY) \
  FAMILY(mixtral)                  \
  FAMILY(qwen3_moe)                \
  FAMILY(olmoe)                    \
  FAMILY(qwen2_moe)                \
  FAMILY(ernie4_5_moe)             \
  FAMILY(minimax_m2)               \
  FAMILY(glm4_moe)                 \
  FAMILY(granitemoe)               \
  FAMILY(granitemoeshared)         \
  FAMILY(hy_v3)                    \
  FAMILY(gpt_oss)                  \
  FAMILY(deepseek_v3)              \
  FAMILY(deepseek_v2)              \
  FAMILY(glm4_moe_lite)            \
  FAMILY(deepseek_v32)             \
  FAMILY(glm_moe_dsa)              \
  FAMILY(qwen3_5_moe_text)         \
  FAMILY(qwen3_next)               \
  FAMILY(nemotron_h)               \
  FAMILY(granitemoehybrid)         \
  FAMILY(gemma4_text)              \
  FAMILY(llama)                    \
  FAMILY(qwen2)                    \
  FAMILY(qwen3)                    \
  FAMILY(mistral)

namespace moiety {

// As llama.cpp's converter tells them apart.
enum class TokenizerKind : uint8_t { kUnknown, kByteLevel, kSentencePiece };

// A key of config.json that is the same thing as a field of `model`, in reading and in writing.
struct HfField {
  const char* key;
  const char* path;  // such as "attention.heads"
  bool may_be_null = false;
};

// Names a setting of the model that some code cannot run with, or gives "".
using HfLimit = std::string (*)(const config::Model&);

// llama.cpp and vLLM implement a family as it was published, which is less than transformers does.
struct HfPublished {
  // The settings that one of them takes for granted. Null stands for the default that follows from
  // other settings.
  nlohmann::json settings = {};
  HfLimit limit = nullptr;
  bool ties_embeddings = true;
  bool has_llama3_scaling = false;
  // If not, they are trusted only with a model that came from the family's own config.json.
  bool takes_own_models = true;
  // Those that llama.cpp's converter reads for the family.
  std::vector<TokenizerKind> tokenizers{TokenizerKind::kByteLevel};
};

// How a family that has multi-token prediction stores those layers.
struct HfMtp {
  // The name of a tensor of the MTP layer `layer`, from 0, in a model with `layers` others. `usual`
  // is what follows the layer's number in DeepSeek-V3's files, or the start of that.
  std::string (*name_of)(int layers, int layer, const std::string& usual) =
      [](int layers, int layer, const std::string& usual) {
        return concat("model.layers.", layers + layer, ".", usual);
      };
  bool copies_embeddings = true;  // whether each has the embedding and the head once more
  int most_layers = 16;
  bool only_carried =
      false;  // whether they are unlike ours, and so can be passed on but not trained
};

// Keys have the names that most families use, except in `write`.
struct HfFamily {
  std::string name = {};  // the `model_type`, which comes from the list above
  const char* architecture;
  const char* alias = "";  // another `model_type` with the same keys and code
  // The keys that transformers reads for this family, with their defaults there. Those that all
  // families share, in family.cc, are added.
  nlohmann::json settings;
  HfSpellings spellings = {};
  std::vector<HfField> fields = {};  // beyond the usual ones in config.cc
  // What its code does whatever the config says, as fields of `model` in text format.
  const char* fixed = "";
  // Rewrites keys into those that other families have, before any is read.
  void (*normalize)(HfSettings&) = nullptr;
  // These run last, for keys that only this family has, or understands in its own way.
  void (*read)(const HfSettings&, config::Model&) = nullptr;
  void (*write)(const config::Model&, nlohmann::json& file) = nullptr;
  // Whether a layer has a window, by `max_window_layers`, if there are no `layer_types`.
  bool (*slides)(int layer, int boundary) = [](int layer, int first) { return layer >= first; };
  std::vector<HfName> tensors = {};      // tried before the usual ones in decoder_tensors.cc
  const char* stored_prefix = "model.";  // that its published files have in place of "model."
  // Parameters of an MoE layer that its files hold even if the model has no use for them.
  std::vector<std::string> always_has = {};
  HfMtp mtp = {};
  HfLimit limit = nullptr;  // of its code in transformers
  HfPublished published = {};
  // A larger `router_aux_loss_coef` in its files is not one to train with.
  double largest_aux_loss_coefficient = HUGE_VAL;
  bool has_recurrence = false;
  bool may_be_dense = false;     // though it has keys for experts
  bool only_own_models = false;  // whether export tries it only for a model that came from it

  bool has_experts() const { return settings.contains("num_experts"); }
  bool has_latent_attention() const { return settings.contains("kv_lora_rank"); }
  bool has_indexer() const { return settings.contains("index_topk"); }
  bool has_mtp() const { return settings.contains("num_nextn_predict_layers"); }
  bool converts_with(TokenizerKind kind) const {
    return std::ranges::count(published.tokenizers, kind) > 0;
  }
};

namespace hf {
#define MOIETY_DECLARE_FAMILY(name) HfFamily name();
MOIETY_HF_FAMILIES(MOIETY_DECLARE_FAMILY)

// The limit of DeepSeek-V3's router, which takes the two best experts of each group.
inline std::string groups_of_one(const config::Model& model) {
  return model.experts().count() < 2 * model.router().groups() ? "model.experts.count" : "";
}
}  // namespace hf

std::span<const HfFamily> hf_families();
// Null if there is none of that name.
const HfFamily* find_hf_family(std::string_view name);

// The text of a config.json as transformers understands it: the keys that its family reads, with
// defaults filled in. What moiety does not implement is refused.
std::pair<const HfFamily&, HfSettings> read_hf_settings(std::string_view text,
                                                        const std::string& name);

// What an MTP layer's copies of the embedding and the head are usually called.
inline constexpr const char* kMtpEmbeddingCopy = "embed_tokens.weight";
inline constexpr const char* kMtpHeadCopy = "shared_head.head.weight";

// All parameters of a resolved architecture, and then the family's placeholders.
std::vector<HfPiece> hf_pieces(const config::Model& model, const HfFamily& family);

}  // namespace moiety
