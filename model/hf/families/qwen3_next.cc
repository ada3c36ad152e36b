#include <numeric>

#include "model/hf/recurrence_config.h"

namespace moiety {
namespace {

void read_qwen3_next(const HfSettings& settings, config::Model& model) {
  hf::qwen2_moe().read(settings, model);
  const int interval = std::max(1, settings.get_or("full_attention_interval", 4));
  read_recurrent_layers(settings, [&](int layer) { return (layer + 1) % interval != 0; }, model);
}

// llama.cpp's converter reads only the interval.
void write_qwen3_next(const config::Model& model, nlohmann::json& file) {
  write_recurrent_layers(model, "linear_attention", "full_attention", file);
  const nlohmann::json& types = file["layer_types"];
  file["full_attention_interval"] =
      1 + (std::find(types.begin(), types.end(), "full_attention") - types.begin());
}

// Ours are all gates and then all queries. There, each head has its query and then its gate.
int64_t gate_after_query(const config::Model& model, int64_t row) {
  const int64_t size = model.attention().head_size();
  const int64_t width = size * model.attention().heads();
  return row % width / size * 2 * size + row % size + (row < width ? size : 0);
}

// Ours are runs of rows, each of which has so many for every key head. There, each key head has its
// rows of all runs together.
int64_t by_key_head(const config::Model& model, std::initializer_list<int64_t> sizes, int64_t row) {
  const int64_t heads = model.recurrence().key_heads();
  int64_t before = 0;
  for (const int64_t size : sizes) {
    if (row < heads * size)
      return row / size * std::reduce(sizes.begin(), sizes.end()) + before + row % size;
    row -= heads * size;
    before += size;
  }
  return row;
}

int64_t qkvz_by_key_head(const config::Model& model, int64_t row) {
  const config::Recurrence& own = model.recurrence();
  const int64_t values = int64_t{own.heads()} / own.key_heads() * own.head_size();
  return by_key_head(model, {own.key_size(), own.key_size(), values, values}, row);
}

int64_t ba_by_key_head(const config::Model& model, int64_t row) {
  const int64_t group = model.recurrence().heads() / model.recurrence().key_heads();
  return by_key_head(model, {group, group}, row);
}

std::string name_in_qwen_mtp(int /*layers*/, int layer, const std::string& usual) {
  for (const auto& [part, own] :
       {std::pair<std::string, const char*>{"enorm.", "pre_fc_norm_embedding."},
        {"hnorm.", "pre_fc_norm_hidden."},
        {"eh_proj.", "fc."},
        {"shared_head.norm.", "norm."}}) {
    if (usual.starts_with(part)) return concat("mtp.", own, usual.substr(part.size()));
  }
  return concat("mtp.layers.", layer, ".", usual);
}

}  // namespace
}  // namespace moiety

moiety::HfFamily moiety::hf::qwen3_next() {
  using enum HfLayout;
  std::vector<HfName> tensors{
      {"recurrence.qkvz", "linear_attn.in_proj_qkvz.weight", {}, kPlain, qkvz_by_key_head},
      {"recurrence.ba", "linear_attn.in_proj_ba.weight", {}, kPlain, ba_by_key_head},
      {"attention.qkv*:q", "self_attn.q_proj.*", {}, kPlain, gate_after_query}};
  for (const std::vector<HfName>& more : {mamba_tensors("linear_attn"), qwen2_moe().tensors})
    tensors.insert(tensors.end(), more.begin(), more.end());
  return {.architecture = "Qwen3NextForCausalLM",
          .settings = R"({
        "vocab_size": 151936, "hidden_size": 2048, "num_hidden_layers": 48, "rms_norm_eps": 1e-6,
        "num_attention_heads": 16, "num_key_value_heads": 2, "head_dim": 256,
        "attention_bias": false, "partial_rotary_factor": 0.25, "layer_types": null,
        "full_attention_interval": 4, "linear_conv_kernel_dim": 4, "linear_key_head_dim": 128,
        "linear_value_head_dim": 128, "linear_num_key_heads": 16, "linear_num_value_heads": 32,
        "num_experts": 512, "num_experts_per_tok": 10, "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512, "norm_topk_prob": true, "intermediate_size": 5632,
        "decoder_sparse_step": 1, "mlp_only_layers": [], "router_aux_loss_coef": 0.001,
        "num_nextn_predict_layers": 1, "max_position_embeddings": 32768})"_json,
          .fields = {{"linear_conv_kernel_dim", "recurrence.taps"},
                     {"linear_key_head_dim", "recurrence.key_size"},
                     {"linear_value_head_dim", "recurrence.head_size"},
                     {"linear_num_key_heads", "recurrence.key_heads"},
                     {"linear_num_value_heads", "recurrence.heads"}},
          .fixed =
              "attention { qk_norm: PER_HEAD output_gate: true } norm { zero_centered: true } "
              "recurrence { convolution_bias: false }",
          .read = read_qwen3_next,
          .write = write_qwen3_next,
          .tensors = tensors,
          .always_has = qwen2_moe().always_has,
          .mtp = {.name_of = name_in_qwen_mtp, .copies_embeddings = false, .most_layers = 1},
          .published = {.takes_own_models = false},
          .has_recurrence = true};
}
