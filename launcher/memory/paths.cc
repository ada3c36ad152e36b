#include "launcher/memory/paths.h"

#include "absl/strings/str_join.h"
#include "launcher/config/gpu_settings.h"
#include "model/config/architecture.h"
#include "model/config/media_shape.h"
#include "runtime/ops/attention/fused.h"
#include "runtime/ops/experts.h"

#ifdef MOIETY_WITH_CUDA
#include "runtime/cuda/device.h"
#endif

namespace moiety {
namespace {

constexpr const char* kBlockedAttention = "GEMMs and a softmax";

// One kind of attention in a model, at its longest.
struct AttentionSite {
  std::string part;
  Heads heads;
  int64_t queries, keys;
  ops::AttentionOptions rule = {.causal = false};
  bool cross = false;
  bool biased = false;
};

// Sites of one part follow each other.
std::vector<AttentionSite> attention_sites(const config::Run& run) {
  const config::Model& model = run.model();
  const int64_t length = run.data().sequence_length();
  std::vector<AttentionSite> sites;
  for (int layer = 0; layer < model.layers(); ++layer) {
    const int64_t window = window_of(model, layer);
    if (!sites.empty() && sites.back().rule.window == window) continue;
    sites.push_back({"attention",
                     heads_of(model),
                     length,
                     length,
                     {.window = window},
                     false,
                     model.attention().modality_bias()});
  }
  const auto crossing = [&](const Heads& heads) -> ops::AttentionOptions {
    const auto temperature = static_cast<float>(model.cross_attention().temperature());
    return {.causal = false, .scale = ops::softmax_scale(heads.size, temperature)};
  };
  const int64_t frames = model.audio().max_frames();
  int64_t gated_features = 0;
  for (const Modality modality : kMedia) {
    const MediaShape shape(model, modality);
    if (!shape.enabled() || shape.fusion() == config::NATIVE) continue;
    const std::string name = shape.is_image() ? "image" : "audio";
    const int64_t patches = shape.class_tokens() + shape.patches(frames);
    const int64_t features = shape.features(frames);
    if (shape.encoder().layers() > 0) {
      sites.push_back({name + " encoder", shape.heads(), patches, patches});
    }
    if (shape.fusion() == config::QUERY) {
      sites.push_back({name + " queries", shape.heads(), features, features});
      sites.push_back({name + " queries", shape.heads(), features, shape.pooled_patches(frames),
                       crossing(shape.heads()), true});
    }
    if (shape.fusion() == config::GATED) gated_features = larger(gated_features, features);
  }
  if (gated_features > 0) {
    sites.push_back({"cross-attention", cross_heads_of(model), length, gated_features,
                     crossing(cross_heads_of(model)), true});
  }
  return sites;
}

std::string obstacle_to_grouping(const config::Run& run, DType precision, const GpuKind& gpu) {
  const std::string own =
      ops::grouped_gemm_obstacle(precision, run.model().width(), run.model().experts().width());
  const std::string general =
      fast_paths_of(run.gpu()).grouped_gemm_obstacle(gpu.capability, gpu.libraries);
  return general.empty() ? own : general;
}

std::string obstacle_to_fusing(const config::Run& run, DType precision, const GpuKind& gpu,
                               const Heads& heads, bool biased) {
  const cuda::FastPaths allowed = fast_paths_of(run.gpu());
  const std::string own = ops::fused_attention_obstacle(allowed.attention_limits(gpu.capability),
                                                        precision, heads, biased);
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
  return ops::fused_attention_objection(library, site.heads, spans, site.rule, site.cross);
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

bool experts_are_grouped(const config::Run& run, DType precision, const GpuKind& gpu) {
  return obstacle_to_grouping(run, precision, gpu).empty();
}

bool attention_is_fused(const config::Run& run, DType precision, const GpuKind& gpu,
                        const Heads* heads) {
  const bool biased = heads == nullptr && run.model().attention().modality_bias();
  return obstacle_to_fusing(run, precision, gpu, heads == nullptr ? heads_of(run.model()) : *heads,
                            biased)
      .empty();
}

std::vector<Path> gpu_paths(const config::Run& run, DType precision, const GpuKind& gpu,
                            FusedAttention* library, int64_t micro_batch) {
  std::vector<Path> paths;
  if (moe_layer_count(run.model()) > 0) {
    const std::string why = obstacle_to_grouping(run, precision, gpu);
    paths.push_back({"experts", why.empty() ? "CUTLASS grouped GEMM" : "cuBLASLt for each", why});
  }
  const char* fused =
      run.gpu().attention() == config::Gpu::FASTEST ? "cuDNN, fastest" : "cuDNN, repeatable";
  for (const AttentionSite& site : attention_sites(run)) {
    std::string why = obstacle_to_fusing(run, precision, gpu, site.heads, site.biased);
    if (why.empty() && library != nullptr) why = objection_to(site, *library, micro_batch);
    add_path(paths, {site.part, why.empty() ? fused : kBlockedAttention, why});
  }
  return paths;
}

std::vector<Path> paths_on([[maybe_unused]] Device& device, const config::Run& run,
                           [[maybe_unused]] DType precision, [[maybe_unused]] int64_t micro_batch) {
#ifdef MOIETY_WITH_CUDA
  if (auto* gpu = dynamic_cast<cuda::CudaDevice*>(&device)) {
    FusedAttention* library = precision == DType::kBF16 ? gpu->fused_attention() : nullptr;
    return gpu_paths(run, precision, {gpu->capability()}, library, micro_batch);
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
