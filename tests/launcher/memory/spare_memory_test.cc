// What a plan does with the memory that is left once a job fits.
#include <gtest/gtest.h>

#include "launcher/memory/memory_plan.h"
#include "tests/support/rig.h"

namespace moiety::test {
namespace {

MemoryPlan plan_on_a_gpu(double gib, std::vector<std::string> overrides = {}) {
  overrides.insert(overrides.begin(), {"model.vocabulary=151936", "data.sequence_length=4096",
                                       "train.global_batch=4", "train.micro_batch=4"});
  return plan_memory(small_run(overrides),
                     {.hosts = {0},
                      .precision = DType::kBF16,
                      .tiling = kGpuTiling,
                      .gpu_capability = 90,
                      .device_bytes = static_cast<int64_t>(gib * (1 << 30))},
                     Purpose::training());
}

// 4,096 rows of these logits take 1.16 GiB, and a quarter more for gaps.
TEST(SpareMemory, GoesToFewerChunksOfTheHead) {
  for (const auto& [gib, rows] : {std::pair(2.0, 0), {2.7, 6144}, {4.0, 8192}}) {
    const MemoryPlan plan = plan_on_a_gpu(gib);
    EXPECT_TRUE(plan.fits()) << gib;
    EXPECT_EQ(plan.options.logit_rows, rows) << gib;
    EXPECT_EQ(plan.options.recompute, ExecutionOptions::Recompute::kNothing) << gib;
  }
  EXPECT_EQ(plan_on_a_gpu(80, {"memory.budget_gib=3"}).options.logit_rows, 8192);
  EXPECT_EQ(plan_on_a_gpu(80, {"model.vocabulary=300"}).options.logit_rows, 0);
  EXPECT_EQ(plan_on_a_gpu(80, {"memory.logit_rows=1000"}).options.logit_rows, 1000);
}

TEST(SpareMemory, NeverMakesAChunkOfTwoToThe31Logits) {
  EXPECT_EQ(plan_on_a_gpu(80, {"model.vocabulary=131000"}).options.logit_rows, 16384);
  EXPECT_EQ(plan_on_a_gpu(80).options.logit_rows, 8192);
  EXPECT_EQ(plan_on_a_gpu(80, {"model.vocabulary=262144"}).options.logit_rows, 6144);
}

TEST(SpareMemory, OfThePassesGoesToBatchesOfOffloadedUpdates) {
  const auto plan_with = [](const char* length) {
    return plan_on_a_gpu(80, {"memory.resident_share=0", "model.width=512", "model.layers=4",
                              "model.experts.width=1024", "model.experts.count=256", length});
  };
  EXPECT_EQ(plan_with("data.sequence_length=4096").options.offloaded_batch_bytes, 512 << 20);
  // Three batches are on the device at once, and 1,024 rows of logits take 297 MiB.
  const MemoryPlan plan = plan_with("data.sequence_length=256");
  EXPECT_GE(plan.options.offloaded_batch_bytes, 64 << 20);
  EXPECT_LT(plan.memory.activations, 512 << 20);
}

TEST(SpareMemory, OfTheHostGoesHalfToCaches) {
  constexpr int64_t kHost = 1 << 30;
  const Resources ranks{.hosts = {0}, .host_bytes = kHost / 5 * 4, .whole_host_bytes = kHost};
  const MemoryPlan plan = plan_memory(small_run(), ranks, Purpose::training());
  EXPECT_NEAR(host_bytes_of(plan.memory, ranks) + 2 * real(plan.spare_host_bytes), kHost, 2);
}

}  // namespace
}  // namespace moiety::test
