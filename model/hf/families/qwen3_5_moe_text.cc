#include "model/hf/family.h"

moiety::HfFamily moiety::hf::qwen3_5_moe_text() {
  HfFamily family = qwen3_next();
  family.architecture = "Qwen3_5MoeForCausalLM";
  for (const char* key :
       {"norm_topk_prob", "intermediate_size", "decoder_sparse_step", "mlp_only_layers"})
    family.settings.erase(key);
  family.settings.update(R"({
      "vocab_size": 248320, "num_hidden_layers": 40, "num_experts": 256, "num_experts_per_tok": 8})"_json);
  family.spellings = {{{"num_nextn_predict_layers", "mtp_num_hidden_layers"}}};
  family.read = [](const HfSettings& settings, config::Model& model) {
    qwen3_next().read(settings, model);
    model.mutable_router()->set_renormalize(true);
  };
  std::erase_if(family.tensors, [](const HfName& row) {
    return row.ours == "recurrence.qkvz" || row.ours == "recurrence.ba";
  });
  family.tensors.insert(family.tensors.end(),
                        {{"recurrence.qkvz:qkv", "linear_attn.in_proj_qkv.weight"},
                         {"recurrence.qkvz:z", "linear_attn.in_proj_z.weight"},
                         {"recurrence.ba:b", "linear_attn.in_proj_b.weight"},
                         {"recurrence.ba:a", "linear_attn.in_proj_a.weight"}});
  return family;
}
