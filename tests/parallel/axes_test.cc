// Sharded weights, pipelines and context parallelism, none of which may change the step.
#include <gmock/gmock.h>

#include "launcher/eval/evaluation.h"
#include "tests/support/files.h"
#include "tests/support/ranks_fixture.h"

namespace moiety::test {
namespace {

const std::vector<int64_t> kUnevenLengths{9, 4, 9, 1, 7, 9, 3};

Settings joined(Settings settings, const Settings& more) {
  settings.insert(settings.end(), more.begin(), more.end());
  return settings;
}

const std::vector<std::pair<int, Settings>> kOtherAxes{
    {3, {"parallel.shard_weights=true", "parallel.expert=2"}},
    {4, {"parallel.shard_weights=true", "parallel.expert=1", "parallel.ranks_per_host=2"}},
    {3, {"parallel.pipeline=3"}},
    {4, {"parallel.pipeline=2", "parallel.virtual_stages=2"}},
    {3, {"parallel.context=3", "parallel.expert=2"}},
    {5, {"parallel.context=5", "parallel.shard_weights=true"}},
    {4,
     {"parallel.pipeline=2", "parallel.context=2", "parallel.shard_weights=true",
      "parallel.expert=1"}}};

TEST_F(Ranks, OtherAxesMatchOneRank) {
  for (const auto& [count, axes] : kOtherAxes) {
    for (const Settings& variant :
         {Settings{"train.micro_batch=1", "model.tie_embeddings=true", "model.dense.layers=1"},
          Settings{"train.micro_batch=2", "loss.diversity=0.5", "model.router.capacity_factor=0.7",
                   "model.dropout=0.2"},
          Settings{"train.micro_batch=3", "memory.recompute=BLOCKS",
                   "model.experts.shared_width=5"},
          Settings{"train.micro_batch=2", "parallel.overlap=false", "memory.resident_share=0.5"}}) {
      expect_same_as_one_rank(count, joined(axes + "model.layers=3", variant), kUnevenLengths);
    }
  }
}

TEST_F(Ranks, OtherAxesMatchOneRankWithPublishedMechanisms) {
  for (const auto& [count, axes] : kOtherAxes) {
    for (const Settings& model :
         {kLikeDeepSeek, kLikeGptOss + "model.attention.modality_bias=true"})
      expect_same_as_one_rank(count, joined(axes + "train.micro_batch=2", model), kUnevenLengths);
  }
}

// Groups of unequal size, or that overload a rank, take different ways through a layer.
const std::vector<std::pair<int, Settings>> kPairedAxes{
    {4, {"parallel.ranks_per_host=2"}},
    {3, {"parallel.context=3", "parallel.expert=2"}},
    {4, {"parallel.pipeline=2"}},
    {4, {"parallel.pipeline=2", "parallel.virtual_stages=2", "parallel.context=2"}}};
const std::vector<int64_t> kManyLengths{9, 4, 9, 1, 7, 9, 3, 5, 2, 8, 6};

TEST_F(Ranks, PairedPassesMatchOneRank) {
  for (const auto& [count, axes] : kPairedAxes) {
    for (const Settings& variant :
         {Settings{"train.micro_batch=1", "model.tie_embeddings=true", "model.dense.layers=1"},
          Settings{"train.micro_batch=2", "memory.load_limit=1", "model.mtp.layers=1"}}) {
      expect_same_as_one_rank(
          count, joined(axes + "model.layers=3" + "train.global_batch=64", variant), kManyLengths,
          [](const Rig& rig) { EXPECT_EQ(rig.model.group.options().pairs, rig.world.size() > 1); });
    }
  }
}

// A step of one sample is planned without pairs, whatever the rig then gets.
TEST_F(Ranks, PairingRecomputedPassesChangesNoBit) {
  for (const auto& layout : kPairedAxes) {
    on_ranks(layout.first, [&](MPI_Comm ranks) {
      const Settings settings = joined(layout.second, kLikeQwen35) + "model.layers=3" +
                                "train.micro_batch=1" + "memory.recompute=BLOCKS";
      Rig paired(small_run(settings + "train.global_batch=64"), ranks);
      Rig plain(small_run(settings + "train.global_batch=1"), ranks);
      EXPECT_TRUE(paired.model.group.options().pairs && !plain.model.group.options().pairs);
      const Samples samples = random_samples(plain.run, kManyLengths, 1);
      EXPECT_EQ(paired.gradients(samples).terms, plain.gradients(samples).terms);
      EXPECT_TRUE(paired.gather(kGradients) == plain.gather(kGradients));
    });
  }
}

TEST_F(Ranks, OtherAxesTakeFewerRowsThanRanks) {
  for (const auto& [count, axes] : kOtherAxes)
    expect_same_as_one_rank(count, axes + "model.router.capacity_factor=1", {2});
}

TEST_F(Ranks, OtherAxesTrainAndEvaluateAlikeWhileExpertsMove) {
  const TempFolder folder;
  const Settings common{
      "model.vocabulary=257", "data.sequence_length=5", "train.micro_batch=2",
      "parallel.rebalance_every=1",
      "data.validation.path=" + folder.write("five.txt", "five samples, and a bit more")};
  for (const auto& layout : kOtherAxes) {
    for (const Settings& variant : {Settings{"model.tie_embeddings=true"},
                                    Settings{"optimizer.kind=MUON", "optimizer.qk_clip=0.5",
                                             "model.attention.qk_norm=NONE"}}) {
      on_ranks(layout.first, [&](MPI_Comm ranks) {
        SCOPED_TRACE(testing::PrintToString(joined(layout.second, variant)));
        Rig spread(small_run(joined(joined(common, variant), layout.second)), ranks);
        Rig alone(small_run(joined(common, variant)));
        for (int step = 1; step <= 3; ++step) {
          const Samples samples = random_samples(alone.run, kUnevenLengths, step);
          EXPECT_TRUE(
              all_close({spread.step(samples, step).loss}, {alone.step(samples, step).loss}, 1e-5));
        }
        expect_all_copies_agree(spread);
        const Dataset data(alone.run.data().validation(), alone.run);
        const Evaluation found = evaluate(spread.run, spread.model, data);
        const Evaluation expected = evaluate(alone.run, alone.model, data);
        EXPECT_EQ(found.tokens, expected.tokens);
        EXPECT_TRUE(all_close({found.loss}, {expected.loss}, 1e-5));
      });
    }
  }
}

// Its recomputed blocks read their gradient after later forward passes have made theirs.
TEST_F(Ranks, APipelineKeepsEachMicroBatchsOwnBalanceGradient) {
  for (const char* scope : {"loss.balance_scope=MICRO_BATCH", "loss.balance_scope=GLOBAL_BATCH"}) {
    on_ranks(2, [&](MPI_Comm ranks) {
      const Settings settings{scope, "loss.balance=5", "train.micro_batch=2",
                              "memory.recompute=BLOCKS"};
      Rig alone(small_run(settings));
      const Samples samples = random_samples(alone.run, kUnevenLengths, 1);
      const double loss = alone.gradients(samples).loss;
      for (const char* axis : {"parallel.pipeline=2", "parallel.context=2"}) {
        Rig spread(small_run(settings + axis), ranks);
        EXPECT_TRUE(all_close({spread.gradients(samples).loss}, {loss}, 1e-5)) << axis;
        const Weights gradients = spread.gather(kGradients);
        for (const auto& [key, values] : alone.gather(kGradients))
          EXPECT_TRUE(all_close(gradients.at(key), values, 1e-5)) << axis << key;
      }
    });
  }
}

TEST_F(Ranks, ShardsAndStagesTakeLessMemory) {
  on_ranks(4, [](MPI_Comm ranks) {
    const auto bytes_with = [&](const char* setting) {
      Rig rig(small_run({"model.layers=8", "model.width=64", "model.experts.width=64",
                         "parallel.expert=1", setting}),
              ranks);
      rig.step(random_samples(rig.run, {2, 2, 2, 2}, 1));
      return real(rig.model.store.device().pool().bytes_in_use());
    };
    const double plain = bytes_with("parallel.shard_weights=false");
    EXPECT_LT(bytes_with("parallel.shard_weights=true"), 0.6 * plain);
    EXPECT_LT(bytes_with("parallel.pipeline=4"), 0.6 * plain);
  });
}

}  // namespace
}  // namespace moiety::test
