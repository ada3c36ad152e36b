#include <gmock/gmock.h>

#include "tests/support/recipe_rig.h"

namespace moiety::test {
namespace {

const Settings kBalanceAlone{"loss.balance=2", "loss.importance=0", "loss.z=0"};

// Its documents stay apart, so only the routers' statistics differ from those of the samples.
Batch as_one_sequence(const Samples& samples) {
  Batch batch = batch_of(samples);
  int64_t row = 0;
  for (const int64_t length : batch.lengths)
    batch.breaks.push_back(std::exchange(row, row + length));
  batch.lengths = {row};
  return batch;
}

void expect_balance_of_joined(Rig& wide, const Samples& samples, const std::vector<Batch>& joined) {
  Rig narrow(small_run(kBalanceAlone));
  const StepReport expected = narrow.trainer.compute_gradients(joined);
  const StepReport report = wide.gradients(samples);
  EXPECT_NEAR(*report.term("balance_loss"), *expected.term("balance_loss"), 1e-5);
  EXPECT_TRUE(all_close({report.loss}, {expected.loss}, 1e-5));
  expect_close_tensors(wide.gather(kGradients), narrow.gather(kGradients), 2e-5);
}

MOIETY_ON_EACH_DEVICE(BalanceScope);

TEST_P(BalanceScope, AMicroBatchCountsAsOneSequence) {
  Rig rig(small_run(kBalanceAlone + "loss.balance_scope=MICRO_BATCH" + "train.micro_batch=2" +
                    "memory.recompute=BLOCKS"),
          device());
  const Samples samples = random_samples(rig.run, {5, 3, 2, 6}, 1);
  expect_balance_of_joined(
      rig, samples,
      {as_one_sequence({samples[0], samples[1]}), as_one_sequence({samples[2], samples[3]})});
}

TEST_F(Ranks, TheGlobalBatchCountsAsOneSequence) {
  for (const int count : {1, 2, 3}) {
    on_ranks(count, [](MPI_Comm ranks) {
      Rig rig(small_run(kBalanceAlone + "loss.balance_scope=GLOBAL_BATCH"), ranks);
      const Samples samples = random_samples(rig.run, {5, 3, 2, 6}, 1);
      expect_balance_of_joined(rig, samples, {as_one_sequence(samples)});
    });
  }
}

TEST(GlobalBalance, LaterMicroBatchesMeetTheLoadSoFar) {
  const auto balance = [](const char* scope, const std::vector<uint64_t>& seeds) {
    Rig rig(small_run({concat("loss.balance_scope=", scope), "train.micro_batch=1"}));
    Samples samples;
    for (const uint64_t seed : seeds) samples.push_back(random_samples(rig.run, {4}, seed)[0]);
    return *rig.gradients(samples).term("balance_loss");
  };
  EXPECT_NEAR(balance("GLOBAL_BATCH", {1, 1}), balance("SEQUENCE", {1}), 1e-5);
  EXPECT_LT(balance("GLOBAL_BATCH", {1, 2}), balance("MICRO_BATCH", {1, 2}) - 0.01);
}

TEST_F(Ranks, SmoothingAndGroupLimitedRoutingMatchOneRank) {
  for (const int count : {2, 3}) {
    expect_same_as_one_rank(count,
                            {"model.experts.count=8", "model.router.groups=4",
                             "model.router.top_groups=2", "loss.label_smoothing=0.1"},
                            {9, 4, 1, 7});
  }
}

using TermValues = std::map<std::string, double>;

TermValues weights_of(const TermWeights& weights) {
  TermValues values;
  for (const auto& loss : weights.losses()) {
    for (const Term& term : loss->terms) values[term.key] = term.weight;
  }
  return values;
}

TermValues weights_after(const std::string& tasks, const std::vector<Row>& losses) {
  const config::Run run =
      small_recipe("model { heads { classes: 2 } } loss { tasks { smoothing: 0.5 " + tasks + "} }");
  checkpoint::RecipeState state;
  TermWeights weights(run);
  for (const Row& pair : losses) {
    StepReport report;
    report.terms.emplace_back("lm_loss", pair[0]);
    if (pair.size() > 1) report.terms.emplace_back("classifier_loss", pair[1]);
    weights.adapt(report);
  }
  weights.save(state);
  TermWeights resumed(run);
  resumed.restore(state);
  EXPECT_EQ(weights_of(resumed), weights_of(weights));
  return weights_of(weights);
}

TEST(TaskWeights, FollowTheLossesAsAsked) {
  const auto expect = [](const std::string& tasks, const Row& expected) {
    // The means end at 3 and 1, from 8 and 1.
    const TermValues weights = weights_after(tasks, {{8, 1}, {2}, {1, 1}});
    EXPECT_TRUE(all_close({weights.at("lm_loss"), weights.at("classifier_loss")}, expected, 1e-12))
        << tasks;
    EXPECT_FALSE(weights.contains("action_loss"));
    EXPECT_EQ(weights.at("balance_loss"), 0.1);
  };
  expect("classifier: 3", {1, 3});
  expect("adapt: INVERSE_LOSS classifier: 3", {0.5, 4.5});
  expect("adapt: INVERSE_LOSS max_ratio: 1.5", {0.8, 1.2});
  expect("adapt: PROGRESS", {6.0 / 11, 16.0 / 11});
}

}  // namespace
}  // namespace moiety::test
