#include "launcher/memory/fp8.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "absl/strings/str_join.h"
#include "runtime/ops/fp8.h"

namespace moiety {
namespace {

double bytes_of_weight(const Parameter& weight, const Choices& choices) {
  const int64_t slots = weight.of_experts() ? choices.layout.slots_of(0) : 1;
  return real(ops::fp8_bytes(slots * element_count(weight.shape), true));
}

double bytes_of_rows(double rows, int64_t width) {
  return std::ceil(rows) * real(ops::fp8_bytes(width, false));
}

bool has_copies(const Parameter& weight, const Choices& choices) {
  if (!weight.of_experts()) return !weight.sharded;
  const ExpertLayout& layout = choices.layout;
  const bool is_sharded =
      layout.axes().shards_weights && layout.ep_groups_in_stage() > 1 && weight.trained;
  return choices.options.resident_share == 1 && !is_sharded;
}

}  // namespace

void check_fp8(const config::Run& run, const Resources& ranks) {
  if (!run.gpu().fp8()) return;
  if (ranks.gpu_capability != 90)
    refuse("gpu.fp8 needs a GPU of compute capability 9.0, such as an H100. Set it to false");
  const ModelOutline outline(run.model(), run.lora());
  const auto [kernel, why] = grouping_of(run, outline.parameters, ranks.precision, {});
  if (kernel != cuda::GroupedKernel::kHopper)
    refuse("gpu.fp8 needs Hopper's grouped GEMM, but ", why);
  if (std::ranges::none_of(outline.parameters.all(), ops::suits_fp8)) {
    refuse("gpu.fp8 needs matrices that are not quantized and whose sizes are multiples of ",
           kFp8Block, ", but this model has none");
  }
}

Path fp8_path(const config::Run& run) {
  const ModelOutline outline(run.model(), run.lora());
  std::set<std::string> others;
  for (const Parameter& weight : outline.parameters.all()) {
    if (ops::is_block_matrix(weight) && !ops::suits_fp8(weight)) others.insert(weight.kind);
  }
  return {"blocks' matrices", "FP8",
          others.empty() ? "" : concat("bf16 for ", absl::StrJoin(others, ", "))};
}

double fp8_copies(const ParameterStore& store, const Choices& choices) {
  double bytes = 0;
  for (const Parameter& weight : store.all()) {
    if (weight.held && ops::suits_fp8(weight) && has_copies(weight, choices))
      bytes += 2 * (bytes_of_weight(weight, choices) + Pool::kAlignment);
  }
  return bytes;
}

double fp8_scratch(const ParameterStore& store, const config::Model& model, const Workload& work,
                   const Choices& choices) {
  const double computed = work.half_tokens() * work.load * model.router().top_k();
  const double arrived = work.keeps_expert_outputs
                             ? computed
                             : std::min(computed, work.half_tokens() * real(work.group.ranks));
  const bool reprojects = work.options.recompute == ExecutionOptions::Recompute::kExperts;
  std::map<int, double> of_experts;  // both matrices of a unit at once
  double most = 0;
  for (const Parameter& weight : store.all()) {
    if (!weight.held || !ops::suits_fp8(weight)) continue;
    const double own = has_copies(weight, choices) ? 0 : bytes_of_weight(weight, choices);
    double bytes = own + bytes_of_rows(work.half_tokens(), std::ranges::max(weight.shape));
    if (weight.of_experts() && weight.name.ends_with("up")) {
      bytes = of_experts[weight.unit] +=
          (reprojects ? 2 : 1) * (own + bytes_of_rows(arrived, weight.shape[1])) +
          bytes_of_rows(std::min(computed, real(work.tiling.expert_rows)), weight.shape[0]);
    } else if (weight.of_experts()) {
      bytes = of_experts[weight.unit] += own;
    }
    most = std::max(most, bytes);
  }
  return most;
}

}  // namespace moiety
