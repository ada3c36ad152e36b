#include <gmock/gmock.h>

#include "launcher/config/optimizer.h"
#include "launcher/memory/whole_matrices.h"
#include "tests/support/ranks_fixture.h"

namespace moiety::test {
namespace {

const Settings kMuonAndClip{"optimizer.kind=MUON", "optimizer.qk_clip=0.001",
                            "optimizer.epsilon=1e-5", "model.attention.qk_norm=NONE"};

TEST_F(Ranks, MuonAndQkClipTakeTheSameStepsInAnyLayout) {
  for (const Settings& more :
       {Settings{"parallel.expert=2", "parallel.rebalance_every=1", "parallel.spare_slots=1"},
        Settings{"memory.resident_share=0.5", "memory.recompute=BLOCKS", "train.micro_batch=1"}}) {
    Settings settings = kMuonAndClip;
    settings.insert(settings.end(), more.begin(), more.end());
    on_ranks(5, [&](MPI_Comm ranks) {
      Rig spread(small_run(settings), ranks);
      Rig alone(small_run(kMuonAndClip));
      for (int step = 1; step <= 2; ++step) {
        const Samples samples = random_samples(alone.run, {7, 5, 6, 4}, step);
        spread.step(samples, step);
        EXPECT_THAT(alone.step(samples, step).extras,
                    testing::Contains(testing::Pair("heads_over_limit", testing::Gt(0))));
      }
      const Weights weights = spread.gather(kWeights);
      for (const auto& [key, values] : alone.gather(kWeights))
        EXPECT_TRUE(all_close(weights.at(key), values, 1e-4)) << key;
    });
  }
}

TEST(QkClip, DoesNothingWithoutAttention) {
  Rig rig(small_run(kMuonAndClip + "model.layers=1" + "model.recurrence.layers=0"));
  EXPECT_THAT(rig.step(random_samples(rig.run, {7, 5}, 1)).extras,
              testing::Not(testing::Contains(testing::Key("largest_logit"))));
}

TEST_F(Ranks, MuonAndQkClipKeepAllBf16CopiesWithTheirMasters) {
  on_ranks(3, [&](MPI_Comm ranks) {
    Rig rig(small_run(kMuonAndClip + "precision=BF16" + "model.attention.qkv_bias=true"), ranks);
    rig.step(random_samples(rig.run, {7, 5, 6}, 1));
    expect_all_copies_agree(rig);
  });
}

TEST(MuonsMatrices, AreThoseInsideBlocks) {
  const config::Run run =
      small_run({"optimizer.kind=MUON", "model.mtp.layers=1", "model.experts.shared_width=8",
                 "model.experts.shared_gate=true", "model.image.fusion=EARLY",
                 "model.norm.modality_offsets=true", "model.heads.classes=3"});
  const ModelOutline model(run.model());
  const auto optimizer = make_optimizer(run.optimizer());
  const auto is_muons = testing::ContainsRegex(
      R"(layers\.[0-9]+\.((attention\.(qkv|output)|(experts|shared|dense|mlp)\.(up|down))(\.weight)?|mtp\.projection)$)");
  for (const Parameter& parameter : model.parameters.all()) {
    EXPECT_EQ(optimizer->needs_whole_matrices(parameter), testing::Value(parameter.name, is_muons))
        << parameter.name;
  }
}

TEST(MuonsMatrices, AreSpreadEvenlyAndReducedInBoundedSpace) {
  const config::Run run = small_run({"optimizer.kind=MUON", "model.layers=48", "model.width=4096",
                                     "model.attention.heads=32", "model.attention.head_size=128"});
  const ModelOutline model(run.model());
  const auto optimizer = make_optimizer(run.optimizer());
  const auto on = [&](int ranks) { return WholeMatrices(model.parameters, *optimizer, ranks); };
  EXPECT_NEAR(8 * on(8).flops(0) / on(1).flops(0), 1, 0.1);
  EXPECT_LT(on(1024).workspace, 1e8);
}

}  // namespace
}  // namespace moiety::test
