#include "launcher/memory/paths.h"

#include "absl/strings/str_join.h"
#include "launcher/config/gpu_settings.h"
#include "model/config/architecture.h"
#include "model/decoder/decoder.h"
#include "runtime/ops/attention/fused.h"
#include "runtime/ops/experts.h"

#ifdef MOIETY_WITH_CUDA
#include "runtime/cuda/device.h"
#include "runtime/cuda/versions.h"
#endif

namespace moiety {
namespace {

constexpr const char* kBlockedAttention = "GEMMs and a softmax";

// Those of one part follow each other, with the decoder's own attention first.
std::vector<AttentionSite> attention_sites(const config::Run& run) {
  std::vector<AttentionSite> sites;
  const auto note = [&](const AttentionSite& site) {
    sites.push_back(site);
    return false;
  };
  ModelOutline(run.model())
      .decoder.cost({.length = run.data().sequence_length(), .is_fused = note});
  std::ranges::stable_sort(sites, {}, [](const AttentionSite& site) {
    return std::pair(site.part == "cross-attention", site.part != "attention");
  });
  return sites;
}

const char* method_of(cuda::GroupedKernel kernel) {
  constexpr std::array kMethods{"cuBLASLt for each", "fused grouped GEMM", "cuBLASLt grouped GEMM",
                                "CUTLASS grouped GEMM for Ampere"};
  return kMethods.at(static_cast<size_t>(kernel));
}

std::string obstacle_to_fusing(const config::Run& run, DType precision, const GpuKind& gpu,
                               const AttentionSite& site) {
  const cuda::FastPaths allowed = fast_paths_of(run.gpu());
  const std::string own = ops::fused_attention_obstacle(allowed.attention_limits(gpu.capability),
                                                        precision, site.heads, site.biased);
  const std::string general = allowed.attention_obstacle(gpu.libraries);
  return general.empty() ? own : general;
}

std::string objection_to(const AttentionSite& site, FusedAttention& library, int64_t sequences) {
  std::vector<Span> spans;
  spans.reserve(sequences);
  for (int64_t i = 0; i < sequences; ++i) {
    spans.push_back(
        {{i * site.queries, (i + 1) * site.queries}, {i * site.keys, (i + 1) * site.keys}});
  }
  return ops::fused_attention_objection(library, site.heads, spans, site.options, site.layout);
}

// A part has one path: the first slow one among its sites, if there is one.
void add_path(std::vector<Path>& paths, Path path) {
  if (paths.empty() || paths.back().part != path.part) {
    paths.push_back(std::move(path));
  } else if (paths.back().why.empty()) {
    paths.back() = std::move(path);
  }
}

std::vector<Path> cpu_paths(const config::Run& run) {
  std::vector<Path> paths;
  if (moe_layer_count(run.model()) > 0) paths.push_back({"experts", "GEMMs for each"});
  // Encoders and cross-attention have no other way either.
  paths.push_back({"attention", kBlockedAttention});
  return paths;
}

}  // namespace

cuda::GroupedChoice grouping_of(const config::Run& run, const ParameterStore& weights,
                                DType precision, const GpuKind& gpu) {
  cuda::GroupedChoice general = fast_paths_of(run.gpu()).grouping(gpu.capability, gpu.libraries);
  if (general.kernel == cuda::GroupedKernel::kNone) return general;
  std::string own = ops::grouped_gemm_obstacle(precision, routed_width(run.model()),
                                               run.model().experts().width());
  for (const Parameter& weight : weights.all()) {
    if (own.empty() && weight.of_experts()) own = ops::grouped_gemm_obstacle(weight);
  }
  return own.empty() ? general : cuda::GroupedChoice{cuda::GroupedKernel::kNone, own};
}

bool attention_is_fused(const config::Run& run, DType precision, const GpuKind& gpu,
                        const AttentionSite& site) {
  return obstacle_to_fusing(run, precision, gpu, site).empty();
}

std::vector<Path> gpu_paths(const config::Run& run, DType precision, const GpuKind& gpu,
                            FusedAttention* library, int64_t micro_batch) {
  std::vector<Path> paths;
  if (moe_layer_count(run.model()) > 0) {
    const auto [kernel, why] =
        grouping_of(run, ModelOutline(run.model(), run.lora()).parameters, precision, gpu);
    paths.push_back({"experts", method_of(kernel), why});
  }
  const AttentionLimits limits = fast_paths_of(run.gpu()).attention_limits(gpu.capability);
  const std::string fused = concat(limits.repeatable ? "cuDNN, repeatable" : "cuDNN, fastest",
                                   limits.ragged ? "" : ", pads odd lengths");
  for (const AttentionSite& site : attention_sites(run)) {
    std::string why = obstacle_to_fusing(run, precision, gpu, site);
    if (why.empty() && library != nullptr) why = objection_to(site, *library, micro_batch);
    add_path(paths, {site.part, why.empty() ? fused : kBlockedAttention, why});
  }
  return paths;
}

std::vector<Path> planned_paths(const config::Run& run, DType precision, int capability) {
  if (capability == 0) return cpu_paths(run);
  GpuKind gpu{capability};
#ifdef MOIETY_WITH_CUDA
  // Loading cuBLAS takes 0.1 s, so it is asked only if its version matters.
  if (grouping_of(run, ModelOutline(run.model(), run.lora()).parameters, precision, gpu).kernel ==
      cuda::GroupedKernel::kCublasLt) {
    gpu.libraries = cuda::loaded_libraries();
  }
#endif
  return gpu_paths(run, precision, gpu);
}

std::vector<Path> paths_on([[maybe_unused]] Device& device, const config::Run& run,
                           [[maybe_unused]] DType precision, [[maybe_unused]] int64_t micro_batch) {
#ifdef MOIETY_WITH_CUDA
  if (auto* gpu = dynamic_cast<cuda::CudaDevice*>(&device)) {
    FusedAttention* library = precision == DType::kBF16 ? gpu->fused_attention() : nullptr;
    return gpu_paths(run, precision, {gpu->capability(), cuda::loaded_libraries()}, library,
                     micro_batch);
  }
#endif
  return cpu_paths(run);
}

std::string paths_as_text(const std::vector<Path>& paths) {
  return absl::StrJoin(paths, "; ", [](std::string* text, const Path& path) {
    *text += concat(path.part, ": ", path.method);
    if (!path.why.empty()) *text += concat(" (slower: ", path.why, ")");
  });
}

}  // namespace moiety
