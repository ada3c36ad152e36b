#include "model/decoder/lora.h"

#include <cmath>
#include <map>

#include "model/config/name_patterns.h"

namespace moiety {
namespace {

// Encoders, connectors and task heads are no part of a pretrained decoder.
bool is_decoders_own(const Parameter& parameter) {
  return any_matches_part(std::array{"embedding", "head", "final_norm*", "layers"},
                          parameter.name) &&
         !matches_part("layers.*.cross_attention", parameter.name);
}

// Whether the model's family has one matrix there, where ours has parts. PEFT adapts it as a whole.
bool is_one_module(const Parameter& weight, const config::Model& model) {
  return (model.family() == "qwen3_next" && matches_part("layers.*.recurrence", weight.name)) ||
         (model.family() == "granitemoehybrid" && matches_part("layers.*.dense", weight.name));
}

// Null if no target matches.
const config::LoraTarget* target_of(const AdapterSite& site, const config::Model& model,
                                    const config::Lora& lora) {
  const bool peft_refuses =
      model.family() == "nemotron_h" && site.name.ends_with(".recurrence.output");
  if (lora.targets().empty())
    return peft_refuses ? nullptr : &config::LoraTarget::default_instance();
  for (const config::LoraTarget& target : lora.targets()) {
    if (any_matches_part(target.match(), site.name)) return &target;
  }
  return nullptr;
}

// As in PEFT, A starts uniform within one over the root of its inputs, and B at zero.
Adapter declare_adapter(const AdapterSite& site, const config::LoraTarget& target,
                        const config::Lora& lora, ParameterStore& store) {
  const Parameter& weight = *site.weight;
  const int64_t rank = target.has_rank() ? target.rank() : lora.rank();
  const double alpha = target.has_alpha() ? target.alpha() : lora.alpha();
  const auto factor = [&](const std::string& name, int64_t columns, double bound) {
    return &store.declare({.name = name,
                           .shape = {rank, columns},
                           .deviation = static_cast<float>(bound),
                           .placement = weight.placement,
                           .unit = weight.unit,
                           .uniform = true,
                           .hidden = true});
  };
  return {
      factor(site.name_of_a(), weight.shape[1], 1 / std::sqrt(real(weight.shape[1]))),
      factor(site.name_of_b(), site.rows.size(), 0), site.rows.begin,
      static_cast<float>(alpha / (lora.rank_stabilized() ? std::sqrt(real(rank)) : real(rank)))};
}

}  // namespace

const Adapter* AdapterSite::adapter() const {
  const auto found = std::ranges::find(weight->adapters, rows.begin, &Adapter::first_row);
  return found == weight->adapters.end() ? nullptr : &*found;
}

Quantization quantization_of(config::Lora::Quantization setting) {
  using enum Quantization;
  return std::array{kNone, kNone, kInt8, kNf4, kFp8, kMxfp4, kInt4}.at(setting);
}

bool is_of_adapter(const Parameter& parameter) {
  return matches_part("*.lora_[ab]", parameter.name);
}

bool is_projection(const Parameter& parameter) {
  constexpr std::array kParts{"layers.*.attention", "layers.*.dense",       "layers.*.experts",
                              "layers.*.shared.up", "layers.*.shared.down", "layers.*.recurrence",
                              "layers.*.latent"};
  return parameter.shape.size() == 2 && !parameter.always_fp32 && !is_of_adapter(parameter) &&
         any_matches_part(kParts, parameter.name);
}

std::vector<AdapterSite> adapter_sites(const Parameter& weight, const config::Model& model,
                                       const config::Lora& lora) {
  if (!is_projection(weight) || weight.unit > model.layers()) return {};
  if (weight.parts.empty() || weight.of_experts() ||
      (lora.joint_shared_up() && weight.name.ends_with(".shared.up")) ||
      is_one_module(weight, model))
    return {{weight.name, &weight, {0, weight.shape[0]}}};
  const std::string scope = weight.name.substr(0, weight.name.rfind('.') + 1);
  std::vector<AdapterSite> sites;
  Range rows;
  for (const Part& part : weight.parts) {
    rows = {rows.end, rows.end + part.rows};
    sites.push_back({scope + part.name, &weight, rows});
  }
  return sites;
}

void apply_lora(const config::Model& model, const config::Lora& lora, ParameterStore& store,
                size_t first) {
  if (!is_on(lora)) return;
  for (const size_t end = store.all().size(); first < end; ++first) {
    Parameter& weight = store.all()[first];
    if (weight.in_base || is_of_adapter(weight) || !is_decoders_own(weight) ||
        (weight.trained && any_matches_part(lora.learn(), weight.name)))
      continue;
    weight.in_base = true;
    weight.trained = false;
    weight.exact_in_bf16 = lora.base_is_bf16() && !weight.always_fp32;
    if (is_projection(weight) && !any_matches_part(lora.unquantized(), weight.name))
      weight.quantization = quantization_of(lora.quantization());
    for (const AdapterSite& site : adapter_sites(weight, model, lora)) {
      if (const config::LoraTarget* target = target_of(site, model, lora))
        weight.adapters.push_back(declare_adapter(site, *target, lora, store));
    }
  }
}

double value_bytes(const Parameter& parameter, DType precision, const Tiling& tiling) {
  return real(element_count(parameter.value_shape()) * size_of(parameter.dtype(precision, tiling)));
}

Cost lora_cost(const ParameterStore& store, const config::Model& model, const Workload& work,
               int64_t slots) {
  const double choices = work.tokens() * model.router().top_k();
  const double block =
      work.workers * std::min(std::ceil(choices * work.load), real(work.tiling.expert_rows));
  const double expanded_experts = work.workers * real(work.tiling.small_tasks ? 1 : slots);
  // Only a fused grouped GEMM can add to its result.
  const int64_t spare = work.tiling.grouped_gemm && !work.tiling.fused_gemm
                            ? larger(model.width(), int64_t{2} * model.experts().width())
                            : 0;
  Cost cost;
  std::map<int, double> expanded_in_unit;  // both of the experts' matrices at once
  double expanded = 0;
  for (const Parameter& weight : store.all()) {
    if (!weight.in_base || weight.shape.size() != 2) continue;
    const int64_t size = element_count(weight.shape);
    const double rows = weight.of_experts() ? choices : work.tokens();
    if (weight.name != "embedding" || model.tie_embeddings())
      cost.repeated_flops -= 2 * rows * real(size);
    double bytes = weight.quantized() ? work.bytes(size) : 0;
    if (weight.of_experts()) bytes = expanded_in_unit[weight.unit] += expanded_experts * bytes;
    expanded = std::max(expanded, bytes);
    for (const Adapter& adapter : weight.adapters) {
      cost.flops +=
          2 * rows * real(element_count(adapter.a->shape) + element_count(adapter.b->shape));
      cost.scratch = std::max(cost.scratch, (weight.of_experts() ? block : rows) *
                                                work.bytes(round_up(adapter.a->shape[0], 8) +
                                                           (weight.of_experts() ? spare : 0)));
    }
  }
  cost.scratch += expanded;
  return cost;
}

}  // namespace moiety
