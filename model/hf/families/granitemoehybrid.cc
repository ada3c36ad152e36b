#include "model/hf/recurrence_config.h"

namespace moiety {
namespace {

void read_granite_hybrid(const HfSettings& settings, config::Model& model) {
  read_recurrent_layers(settings, [](int) { return true; }, model);
  read_step_limits(settings, model);
  config::Recurrence& own = *model.mutable_recurrence();
  const double size =
      settings.get<double>("mamba_expand") * model.width() / std::max(1, own.heads());
  if (!(size >= 1 && size <= INT32_MAX) || size != std::floor(size))
    settings.refuse_value("mamba_expand");
  own.set_head_size(static_cast<int>(size));
  model.mutable_attention()->set_rope(settings.get_or<std::string>("position_embedding_type", "") ==
                                      "rope");
  // Without experts, what is left is the shared one.
  if (model.experts().count() > 0) return;
  model.mutable_dense()->set_width(model.experts().shared_width());
  model.mutable_experts()->clear_shared_width();
}

void write_granite_hybrid(const config::Model& model, nlohmann::json& file) {
  write_recurrent_layers(model, "mamba", "attention", file);
  write_step_limits(model, file);
  const config::Recurrence& own = model.recurrence();
  file["position_embedding_type"] = model.attention().rope() ? "rope" : "nope";
  if (model.experts().count() == 0) file["shared_intermediate_size"] = model.dense().width();
  if (own.layers().empty() || !own.has_heads()) {
    file["mamba_n_heads"] = 1;
    return;
  }
  file["mamba_expand"] = larger(1, int64_t{own.heads()} * own.head_size() / model.width());
  // A size that does not follow from that must not make the file unreadable.
  if (file["mamba_expand"].get<int64_t>() * model.width() % own.heads() != 0)
    file["mamba_n_heads"] = 1;
  file["mamba_d_head"] = own.head_size();
}

}  // namespace
}  // namespace moiety

moiety::HfFamily moiety::hf::granitemoehybrid() {
  HfFamily family = granitemoeshared();
  family.architecture = "GraniteMoeHybridForCausalLM";
  family.settings.update(R"({
      "shared_intermediate_size": 1024, "position_embedding_type": null, "layer_types": null,
      "mamba_n_heads": 128, "mamba_n_groups": 1, "mamba_d_state": 256, "mamba_d_conv": 4,
      "mamba_expand": 2, "mamba_conv_bias": true, "mamba_proj_bias": false,
      "time_step_limit": null})"_json);
  family.fields.insert(family.fields.end(), {{"mamba_n_heads", "recurrence.heads"},
                                             {"mamba_n_groups", "recurrence.key_heads"},
                                             {"mamba_d_state", "recurrence.key_size"},
                                             {"mamba_d_conv", "recurrence.taps"},
                                             {"mamba_conv_bias", "recurrence.convolution_bias"},
                                             {"mamba_proj_bias", "recurrence.bias"}});
  family.fixed = "router { renormalize: true } recurrence { kind: MAMBA2 }";
  family.read = read_granite_hybrid;
  family.write = write_granite_hybrid;
  std::ranges::move(mamba_tensors("mamba"), std::back_inserter(family.tensors));
  family.tensors.push_back({"dense.up", "shared_mlp.input_linear.weight"});
  family.tensors.push_back({"dense.down", "shared_mlp.output_linear.weight"});
  family.always_has = {"shared.up", "shared.down"};
  family.has_recurrence = family.may_be_dense = true;
  return family;
}
