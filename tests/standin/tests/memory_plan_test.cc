// A plan is a promise: a job that starts never needs more memory than it took at start-up.
#include <gmock/gmock.h>

#include <random>

#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "google/protobuf/text_format.h"
#include "launcher/config/parse.h"
#include "launcher/config/preferences.h"
#include "launcher/job/resolve.h"
#include "tests/standin/core/settings.h"
#include "tests/standin/tests/dry_job.h"

namespace moiety::test {
namespace {

constexpr double kGiB = 1 << 30;

config::Run run_from(const std::string& example, const std::string& overrides) {
  config::Run run;
  if (!example.empty()) parse_file(concat(MOIETY_SOURCE_DIR "/examples/", example, ".txtpb"), run);
  for (const auto word : absl::StrSplit(overrides, absl::ByAnyChar(" \n"), absl::SkipEmpty())) {
    apply_override(std::string(word), run);
  }
  resolve(run);
  return run;
}

double gib(int64_t bytes) { return static_cast<double>(bytes) / kGiB; }

void expect_promise_kept(const MemoryPlan& plan, const DryFigures& figures) {
  EXPECT_LE(gib(figures.worst_peak), plan.memory.peak() / kGiB);
  EXPECT_EQ(figures.later_segments, 0);
}

struct LargeJob {
  const char* example;
  DryCluster cluster;
  const char* settings = "";
};

std::string name_of(const LargeJob& job) {
  std::string name =
      concat(job.example, "_on_", job.cluster.ranks, "_of_", std::lround(job.cluster.card_gib),
             "_gib", *job.settings == 0 ? "" : "_amended");
  std::ranges::replace(name, '-', '_');
  return name;
}
void PrintTo(const LargeJob& job, std::ostream* out) { *out << name_of(job); }

// An A100 of 40 GB and an H100 of 80, as the first rank, the last and one between.
std::vector<LargeJob> large_jobs() {
  std::vector<LargeJob> jobs;
  for (const char* example : {"olmoe-1b-7b", "qwen3-30b-a3b", "mixtral-8x7b", "moe-130b"}) {
    for (const auto& [ranks, rank] : {std::pair(1, 0), {8, 7}, {128, 43}}) {
      jobs.push_back({example, {.ranks = ranks, .rank = rank, .capability = 80, .card_gib = 39.4}});
      jobs.push_back({example, {.ranks = ranks, .rank = 0}});
    }
  }
  jobs.push_back({"moe-130b", {.ranks = 1024, .rank = 1023}});
  jobs.push_back({"gpt-oss-20b", {.ranks = 8, .rank = 0}});
  jobs.push_back({"deepseek-v3", {.ranks = 256, .rank = 0}, "train.global_batch=512"});
  jobs.push_back({"qwen3-30b-a3b",
                  {.ranks = 32, .rank = 0},
                  "data.sequence_length=131072 train.global_batch=4"});
  return jobs;
}

using LargeExamples = testing::TestWithParam<LargeJob>;

// The table in docs/performance.md is from its lines.
TEST_P(LargeExamples, TakeWhatThePlanSays) {
  const auto& [example, cluster, settings] = GetParam();
  const config::Run run = laid_out_for(run_from(example, settings), cluster);
  const MemoryPlan plan = plan_for(run, cluster);
  const std::string job = absl::StrFormat("| %s | %d | %.0f |", example, cluster.ranks,
                                          std::ceil(cluster.card_gib / 10) * 10);
  if (!plan.fits()) {
    absl::PrintF("%s %s |\n", job, plan.shortage);
    EXPECT_THROW(run_dry(run, cluster), AgreedFailure);
    return;
  }
  const DryFigures figures = run_dry(run, cluster);
  const MemoryUse memory = planned_for_rank(run, cluster, plan);
  const standin::Tally& tally = figures.at_end;
  absl::PrintF("%s %.1f | %.1f | %.1f | %.1f | %.1f | %.1f | %.0f | %.0f | %d | %d | %d |\n", job,
               plan.memory.reserved() / kGiB, gib(tally.device_bytes), memory.total() / kGiB,
               gib(figures.even_peak), memory.peak() / kGiB, gib(figures.worst_peak),
               memory.on_host / kGiB, gib(tally.pinned_bytes), figures.even.step.launches,
               figures.even.step.host_waits, figures.even.step.nccl_calls);
  expect_promise_kept(plan, figures);
  EXPECT_LE(gib(figures.worst_peak), memory.peak() / kGiB);
  // With one slot on each rank, no move can help.
  if (cluster.ranks > 1 && plan.layout.slots_of(cluster.rank) > 1) {
    EXPECT_GT(figures.experts_moved, 0);
  }
  EXPECT_LE(gib(tally.device_bytes) + standin::settings().taken_gib, cluster.card_gib);
  EXPECT_NEAR(static_cast<double>(tally.device_bytes) / plan.memory.reserved(), 1, 0.05);
  EXPECT_NEAR(static_cast<double>(figures.even_peak) / memory.total(), 1, 0.05);
  // Uploads pass through a ring of 64 MiB.
  EXPECT_LE(gib(tally.pinned_bytes), plan.memory.on_host / kGiB + 0.07);
}

INSTANTIATE_TEST_SUITE_P(, LargeExamples, testing::ValuesIn(large_jobs()),
                         [](const auto& each) { return name_of(each.param); });

// Each list gives one setting, or several that go together, or none.
const std::vector<std::vector<const char*>> kFeatures{
    {"model.width=512", "model.width=1024", "model.width=1000"},
    {"model.layers=1", "model.layers=2", "model.layers=3", "model.layers=7"},
    {"model.vocabulary=300", "model.vocabulary=50257",
     "model.vocabulary=50257 model.tie_embeddings=true"},
    {"model.attention.heads=8 model.attention.head_size=64",
     "model.attention.heads=4 model.attention.head_size=50",
     "model.attention.heads=16 model.attention.kv_heads=2 model.attention.head_size=128"},
    {"", "model.attention.qk_norm=PER_HEAD",
     "model.attention.window=200 model.attention.qkv_bias=true",
     "model.attention.window=128 model.attention.sinks=true model.attention.rope_size=32",
     R"(model.attention.heads=8 model.attention.kv_heads=8 model.attention.head_size=192
        model.attention.rope_size=64 model.attention.latent.kv_rank=256)",
     R"(model.attention.heads=4 model.attention.kv_heads=4 model.attention.latent.kv_rank=512
        model.attention.latent.query_rank=768 model.attention.indexer.top_k=4096)",
     R"(model.attention.heads=4 model.attention.kv_heads=4 model.attention.latent.kv_rank=128
        model.attention.latent.query_rank=256 model.attention.indexer.top_k=256 model.attention.indexer.heads=8)",
     "model.attention.output_gate=true model.attention.value_norm=true model.logit_cap=30"},
    {"", "", "",
     "model.recurrence.layers=0 model.recurrence.heads=16 model.recurrence.head_size=128",
     "model.recurrence.layers=0 model.recurrence.kind=MAMBA2 model.recurrence.key_size=128",
     "model.experts.gated=false model.experts.latent_width=256 model.router.expert_scales=true"},
    {"", "", "", "loss.mtp=0.1", "model.mtp.layers=2 model.router.gate_scale=2",
     "model.experts.bias=true model.experts.activation=CLAMPED_SWIGLU model.router.logit_bias=true",
     "model.experts.activation=MIXED"},
    {"model.experts.count=8 model.experts.width=2048",
     "model.experts.count=60 model.experts.width=300",
     "model.experts.count=64 model.experts.width=256"},
    {"model.router.top_k=1 model.router.renormalize=false", "model.router.top_k=2",
     "model.router.top_k=8"},
    {"", "", "model.experts.shared_width=1024 model.experts.shared_gate=true",
     "model.router.capacity_factor=1.2", "model.experts.identity=8"},
    {"", "", "model.norm.placement=SANDWICH model.dropout=0.1",
     "model.norm.placement=POST model.norm.kind=LAYER",
     "model.layers=4 model.dense.layers=1 model.dense.width=4096 model.activation=MIXED"},
    {"data.sequence_length=512", "data.sequence_length=1100", "data.sequence_length=4096"},
    {"", "", "data.isolate_documents=true"},
    {"train.global_batch=64", "train.global_batch=512",
     "train.global_batch=512 train.micro_batch=3"},
    {"", "", "", "precision=FP32"},
    {"", "", "loss.diversity=0.1 loss.router_diversity=0.1",
     "diagnostics.every=1 diagnostics.activations=false loss.balance_scope=GLOBAL_BATCH"},
    {"", "", "memory.recompute=EXPERTS", "memory.recompute=BLOCKS"},
    {"", "", "", "memory.resident_share=0.4"},
    {"", "", "memory.load_limit=1.3", "parallel.expert=3"},
    {"", "", "parallel.overlap=false", "parallel.chunks=3"},
    {"", "", "gpu.attention=FASTEST", "gpu.attention=GEMMS gpu.grouped_gemm=false"},
    {"", "", "", "optimizer.groups.match=layers.0 optimizer.groups.frozen=true",
     R"(optimizer.groups.name=experts optimizer.groups.match=layers.*.experts train.stages.steps=100
        train.stages.frozen=experts train.stages.1.steps=100 train.stages.1.only=experts)"},
    {"", "", "", "",
     R"(model.image.fusion=EARLY model.image.size=224 model.image.patch=16 model.image.encoder.width=512
        model.image.encoder.layers=4 model.image.encoder.heads=8 model.image.encoder.stem=true
        model.heads.classes=10 data.isolate_documents=false train.global_batch=24)",
     R"(model.image.fusion=GATED model.image.size=224 model.image.patch=16 model.audio.fusion=QUERY
        model.audio.max_frames=3000 model.heads.contrastive_width=256 data.isolate_documents=false
        train.global_batch=12)",
     R"(model.image.fusion=NATIVE model.image.size=128 model.image.patch=8 model.attention.modality_bias=true
        model.attention.latent.kv_rank=0 model.attention.latent.query_rank=0 model.attention.indexer.top_k=0
        data.isolate_documents=false train.global_batch=24)"},
};

// Attention's workspace is the largest tensor here, and the MLP's are still there beside it.
TEST(MemoryPlanOfDenseBlocks, CountsDeferredWeightGradients) {
  const config::Run run = run_from("", R"(model.width=512 model.layers=2 model.attention.heads=16
      model.attention.head_size=128 model.experts.count=8 model.experts.width=256
      model.dense.layers=0 model.dense.width=4096 data.sequence_length=4096 train.global_batch=8
      train.micro_batch=4 memory.recompute=BLOCKS)");
  const DryCluster cluster{.ranks = 2};
  expect_promise_kept(plan_for(run, cluster), run_dry(run, cluster));
}

TEST(MemoryPlanOfHalves, CountsTheSmallerOneAsTheLarger) {
  const config::Run run = run_from("olmoe-1b-7b", "model.experts.width=512 train.micro_batch=3");
  const DryCluster cluster{.ranks = 8};
  expect_promise_kept(plan_for(run, cluster), run_dry(run, cluster));
}

// With the program's own choices of what to recompute and to offload.
TEST(MemoryPlanOfLora, FitsLargeModelsOnOneCardOf24Gigabytes) {
  constexpr const char* kTuning = " lora.rank=16 data.sequence_length=2048 train.global_batch=8";
  constexpr const char* kGptOss20b = R"(model.vocabulary=201088 model.width=2880 model.layers=24
      model.attention.heads=64 model.attention.kv_heads=8 model.attention.head_size=64
      model.attention.sinks=true model.attention.qkv_bias=true model.attention.output_bias=true
      model.experts.count=32 model.experts.width=2880 model.experts.bias=true
      model.experts.activation=CLAMPED_SWIGLU model.router.top_k=4 model.router.logit_bias=true
      lora.quantization=MXFP4 lora.unquantized=layers.*.attention)";
  for (const config::Run& run :
       {run_from("qwen3-30b-a3b", concat("lora.quantization=NF4", kTuning)),
        run_from("", concat(kGptOss20b, kTuning))}) {
    for (const int capability : {80, 90}) {
      const DryCluster cluster{.capability = capability, .card_gib = 22.3};
      const MemoryPlan plan = plan_for(run, cluster);
      ASSERT_TRUE(plan.fits()) << plan.shortage;
      const DryFigures figures = run_dry(run, cluster);
      absl::PrintF("%d layers on sm_%d: %.1f GiB on the card, %.1f at the peak, %.1f on the host\n",
                   run.model().layers(), capability, gib(figures.at_end.device_bytes),
                   gib(figures.worst_peak), gib(figures.at_end.pinned_bytes));
      expect_promise_kept(plan, figures);
      EXPECT_LE(gib(figures.at_end.device_bytes) + standin::settings().taken_gib, cluster.card_gib);
    }
  }
}

TEST(MemoryPlanOfLora, CountsABaseThatMoves) {
  for (const char* more :
       {"lora.quantization=INT8", "lora.learn=embedding memory.resident_share=0.4",
        "lora.quantization=NF4 lora.targets.match=layers.1 memory.resident_share=0.4"}) {
    const config::Run run = run_from("", concat(R"(model.width=1024 model.layers=3
        model.experts.count=16 model.experts.width=2048 data.sequence_length=512 lora.rank=16 )",
                                                more));
    const DryCluster cluster{.ranks = 2};
    SCOPED_TRACE(more);
    expect_promise_kept(plan_for(run, cluster), run_dry(run, cluster));
  }
}

// As `train` notes it on opening the teacher's folder.
void add_teacher(const std::string& overrides, config::Run& run) {
  const config::Run teacher =
      run_from("", concat(overrides, " model.vocabulary=", run.model().vocabulary()));
  config::Distillation& distill = *run.mutable_loss()->mutable_distill();
  distill.set_teacher("unread");
  ASSERT_TRUE(google::protobuf::TextFormat::PrintToString(model_settings(teacher),
                                                          distill.mutable_teacher_settings()));
}

using RandomJobs = testing::TestWithParam<int>;

TEST_P(RandomJobs, NeedNoMoreThanTheyTookAtStartUp) {
  std::mt19937 random(GetParam());
  const auto one_of = [&](const auto& options) {
    return *(std::begin(options) + random() % std::size(options));
  };
  const auto draw_features = [&] {
    std::string drawn;
    for (const auto& options : kFeatures) drawn += concat(one_of(options), " ");
    return drawn;
  };
  const auto is_of_text = [](const std::string& words) {
    return !absl::StrContains(words, "image");
  };
  std::string overrides = draw_features();
  DryCluster cluster{.ranks = one_of(std::array{1, 2, 5, 8, 20, 64}),
                     .ranks_per_host = one_of(std::array{3, 8}),
                     .capability = one_of(std::array{80, 90}),
                     .card_gib = one_of(std::array{6.0, 10.0, 24.0})};
  cluster.rank = static_cast<int>(random() % cluster.ranks);
  overrides +=
      one_of(std::array{"", "", "optimizer.kind=MUON",
                        "optimizer.kind=MUON parallel.expert=2 parallel.rebalance_every=0",
                        "optimizer.kind=MUON optimizer.qk_clip=100 model.attention.qk_norm=NONE"});
  // Neither a teacher nor DPO goes with media, nor DPO with multi-token prediction.
  const auto kind = random() % 4;
  std::string teacher;
  if (kind == 0 && is_of_text(overrides)) {
    teacher = draw_features();
    while (!is_of_text(teacher)) teacher = draw_features();
  } else if (kind == 1 && is_of_text(overrides) && !absl::StrContains(overrides, "mtp")) {
    overrides += " loss.dpo.beta=0.1";
  }
  if (cluster.ranks % 4 == 0) {
    overrides += one_of(std::array{
        "", " parallel.shard_weights=true", " parallel.pipeline=2", " parallel.context=4",
        " parallel.pipeline=2 parallel.context=2 parallel.shard_weights=true"});
  }
  SCOPED_TRACE(concat("rank ", cluster.rank, " of ", cluster.ranks, ", ", cluster.ranks_per_host,
                      " on a host, sm_", cluster.capability, " of ", cluster.card_gib,
                      " GiB: ", overrides, teacher.empty() ? "" : "\nits teacher: ", teacher));
  config::Run run = run_from("", overrides);
  if (!teacher.empty()) add_teacher(teacher, run);
  const MemoryPlan plan = plan_for(run, cluster);
  if (!plan.fits()) {
    EXPECT_THROW(run_dry(run, cluster), AgreedFailure);
    return;
  }
  const DryFigures figures = run_dry(run, cluster);
  expect_promise_kept(plan, figures);
  EXPECT_LE(gib(figures.worst_peak), planned_for_rank(run, cluster, plan).peak() / kGiB);
}

// CI runs the first hundred.
INSTANTIATE_TEST_SUITE_P(, RandomJobs, testing::Range(0, 400));

}  // namespace
}  // namespace moiety::test
