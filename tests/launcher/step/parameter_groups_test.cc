#include <gmock/gmock.h>

#include <cmath>

#include "launcher/config/recipe.h"
#include "launcher/step/lr_schedule.h"
#include "tests/support/files.h"
#include "tests/support/recipe_rig.h"

namespace moiety::test {
namespace {

const Settings kEveryKindOfWeight{"model.attention.qk_norm=PER_HEAD",
                                  "model.attention.qkv_bias=true", "model.experts.shared_width=5"};
const std::string kPartlyFrozen = R"(optimizer { groups {
  match: ["embedding", "layers.0", "*.experts.up", "*norm", "*bias", "head"] frozen: true } })";
const std::string kThreeStages = R"(
  optimizer {
    groups { name: "experts" match: "*.experts" rate_factor: 2 clip_norm: 0.1 }
    groups { name: "head" match: "head" }
  }
  train {
    stages { steps: 2 only: "head" }
    stages { steps: 2 frozen: "head" learning_rate: 0.002 }
    stages { steps: 2 frozen: "experts" }
  })";

MOIETY_ON_EACH_DEVICE(Groups);

TEST_P(Groups, FrozenWeightsKeepTheirBitsAndChangeNoOtherGradient) {
  for (const char* precision : {"precision=FP32", "precision=BF16"}) {
    Rig frozen(small_recipe(kPartlyFrozen, kEveryKindOfWeight + precision), device());
    Rig whole(small_run(kEveryKindOfWeight + precision), device());
    const Samples samples = random_samples(whole.run, {5, 3}, 1);
    const Weights before = whole.gather(kWeights);
    whole.gradients(samples);
    StepReport report = frozen.gradients(samples);
    const Weights all = whole.gather(kGradients);
    const Weights some = frozen.gather(kGradients);
    for (const auto& [key, values] : some) EXPECT_EQ(values, all.at(key)) << key;
    EXPECT_TRUE(some.contains("layers.1.experts.0.down"));
    EXPECT_FALSE(some.contains("layers.1.experts.0.up"));

    frozen.trainer.apply_gradients(1, report);
    for (const auto& [key, values] : frozen.gather(kWeights)) {
      EXPECT_EQ(values == before.at(key), !some.contains(key)) << key;
    }
  }
}

TEST(GroupMemory, BackwardEndsAtTheFirstParameterThatRequiresAGradient) {
  const auto launches = [](const char* frozen) {
    Rig rig(small_recipe(concat("optimizer { groups { match: [", frozen, "] frozen: true } }")));
    Device& device = rig.model.store.device();
    const Counters before = device.counters();
    rig.gradients(random_samples(rig.run, {5}, 1));
    return (device.counters() - before).launches;
  };
  // With the embedding learning, backward must pass both frozen layers, of ten ops or more each.
  EXPECT_LT(launches(R"("embedding", "layers")") + 2 * 10L, launches(R"("layers")"));
}

TEST(GroupMemory, AFrozenPartHasNoGradientOrMomentsAsThePlanSays) {
  const auto bytes = [](const std::string& recipe) {
    const Rig rig(small_recipe(recipe, {"model.width=128", "model.experts.width=64"}));
    return std::pair(static_cast<double>(rig.model.store.device().pool().peak_bytes_in_use()),
                     plan_memory(rig.run, {{0}}, Purpose::training()).memory.state());
  };
  const auto [whole, whole_planned] = bytes("");
  const auto [frozen, frozen_planned] = bytes(kPartlyFrozen);
  EXPECT_LT(frozen, 0.5 * whole);
  EXPECT_NEAR(frozen, frozen_planned, 0.02 * frozen);
  EXPECT_NEAR(whole, whole_planned, 0.02 * whole);
}

// With a large epsilon the first update is not blind to the gradient's scale.
TEST(GroupUpdate, EachGroupHasItsRateDecayAndClipping) {
  Rig rig(small_recipe(R"(optimizer {
    learning_rate: 0.1 schedule: CONSTANT epsilon: 0.01 clip_norm: 0.5
    groups { name: "own" match: "layers.*.attention" clip_norm: 0.01 rate_factor: 3 }
    groups { match: "embedding" rate_factor: 0.5 weight_decay: 0 } })"));
  const Weights before = rig.gather(kWeights);
  StepReport report = rig.gradients(random_samples(rig.run, {9, 4}, 1));
  const Weights gradients = rig.gather(kGradients);
  rig.trainer.apply_gradients(1, report);
  const Weights after = rig.gather(kWeights);

  const auto is_own = [](const std::string& key) { return matches("*.attention.*", key); };
  double own_norm = 0;
  double other_norm = 0;
  for (const auto& [key, values] : gradients) {
    double& norm = is_own(key) ? own_norm : other_norm;
    for (const double value : values) norm = std::hypot(norm, value);
  }
  ASSERT_GT(other_norm, 0.5);
  EXPECT_NEAR(report.grad_norm, std::hypot(own_norm, other_norm), 1e-4);
  EXPECT_THAT(report.extras, testing::Contains(testing::Pair("grad_norm/own",
                                                             testing::DoubleNear(own_norm, 1e-4))));
  for (const auto& [key, values] : gradients) {
    const double rate = 0.1 * (is_own(key) ? 3 : 1) * (key == "embedding" ? 0.5 : 1);
    const double decay = key == "embedding" || key.ends_with("norm") ? 0 : 0.1;
    Row expected = before.at(key);
    for (size_t i = 0; i < expected.size(); ++i) {
      const double clipped = values[i] * (is_own(key) ? 0.01 / own_norm : 0.5 / other_norm);
      expected[i] -= rate * (decay * expected[i] + clipped / (std::abs(clipped) + 0.01));
    }
    EXPECT_TRUE(all_close(after.at(key), expected, 1e-5)) << key;
  }
}

// Adam's first update moves every weight by the rate, but only if it counts as the first.
TEST(GroupUpdate, AThawedWeightStartsAdamAfresh) {
  Rig rig(small_recipe(kThreeStages, {"optimizer.schedule=CONSTANT", "optimizer.weight_decay=0"}));
  const Samples samples = random_samples(rig.run, {9, 4}, 1);
  const Row start = rig.gather(kWeights).at("final_norm");
  for (int step = 1; step <= 3; ++step) rig.step(samples, step);
  for (const double move : reference::add(rig.gather(kWeights).at("final_norm"), start, -1)) {
    EXPECT_NEAR(std::abs(move), 0.002, 1e-5);
  }
  EXPECT_FALSE(rig.gather("means").contains("head"));
}

TEST(Stages, EachHasAScheduleOfItsOwn) {
  const config::Run run = small_recipe(R"(
    optimizer { learning_rate: 1 min_learning_rate: 0.2 warmup_steps: 2 }
    train { stages { steps: 4 } stages { steps: 2 learning_rate: 10 warmup_steps: 0 } })");
  Row rates;
  for (int step = 1; step <= 7; ++step) rates.push_back(learning_rate_at(run, step));
  EXPECT_TRUE(all_close(rates, {0.5, 1, 0.6, 0.2, 6, 2, 2}, 1e-12));
}

TEST(Stages, MistakesAreRefusedByName) {
  const std::map<std::string, std::string> mistakes{
      {R"(optimizer { groups { match: "layer.0" } })",
       "\"layer.0\" matches no parameter. The model has embedding, final_norm, head, "
       "layers.*.attention.output, "},
      {R"(optimizer { groups { match: "layers.1.rout" } })", "matches no parameter"},
      {R"(optimizer { groups { name: "a" } })", "groups[0] has no match"},
      {R"(optimizer { groups { match: "*" } groups { match: "head" } })", "(\"head\") is empty"},
      {R"(optimizer { groups { match: "head" } groups { match: "head" } })", "two of"},
      {R"(optimizer { groups { match: "*" frozen: true } })", "every parameter is frozen"},
      {R"(train { stages { steps: 1 frozen: "body" } })", "stages[0] names \"body\""},
      {R"(train { stages { learning_rate: 1 } })", "stages[0].steps is not set"},
      {R"(train { eval_every: 0 early_stopping { patience: 1 } })", "needs a train.eval_every"},
      {"model { router { groups: 2 } }", "groups (2) must divide"},
      {"model { router { groups: 7 top_groups: 2 } }", "leaves a token 2 experts"},
      {"model { experts { reserved { image: 3 } } }", "model.image.fusion gives the decoder no"},
      {"model { experts { reserved { text: 2 } } }", "leaves text tokens 2 experts"},
      {"model { experts { reserved { text: 4 } } }", "3 experts that nothing uses"},
      {"model { experts { reserved { text: 8 } } }", "adds up to 8"}};
  for (const auto& mistake : mistakes) {
    EXPECT_THAT([&] { small_recipe(mistake.first); }, is_refused_with(mistake.second));
  }
}

// The experts move while they learn and while they are frozen.
TEST_F(Ranks, StagesGiveTheSameWeightsOnAnyLayout) {
  const std::vector<std::pair<int, Settings>> layouts{
      {2, {"parallel.expert=1", "memory.recompute=BLOCKS"}},
      {3, {"parallel.expert=3", "memory.resident_share=0.4", "model.layers=3"}},
      {3, {"parallel.expert=2", "precision=BF16"}}};
  for (const auto& layout : layouts) {
    on_ranks(layout.first, [&](MPI_Comm ranks) {
      const config::Run run = small_recipe(
          kThreeStages, layout.second + "parallel.rebalance_every=1" + "optimizer.epsilon=1e-3");
      Rig spread(run, ranks);
      Rig alone(run);
      const bool rounds = run.precision() == config::Precision::BF16;
      Weights frozen_since;
      double moved_while_frozen = 0;
      for (int step = 1; step <= 6; ++step) {
        for (const Rig* rig : {&spread, &alone}) {
          Row bias(7);
          std::fill_n(bias.begin() + step % 2 * 3, 3, 9);
          rig->set("layers.0.router.selection_bias", bias);
        }
        if (step == 5) frozen_since = spread.gather(kWeights);
        const Samples samples = random_samples(run, {6, 5, 6, 4}, step);
        const StepReport report = spread.step(samples, step);
        EXPECT_TRUE(
            all_close({report.loss}, {alone.step(samples, step).loss}, rounds ? 2e-2 : 1e-5));
        for (const auto& [key, value] : report.extras) {
          if (key == "experts_moved" && step > 4) moved_while_frozen += value;
        }
      }
      EXPECT_EQ(moved_while_frozen > 0, run.parallel().expert() > 1);
      expect_all_copies_agree(spread);
      const Weights weights = spread.gather(kWeights);
      for (const auto& [key, values] : weights) {
        EXPECT_TRUE(!matches("*.experts.*", key) || values == frozen_since.at(key)) << key;
      }
      if (!rounds) expect_close_tensors(weights, alone.gather(kWeights), 1e-5);
    });
  }
}

}  // namespace
}  // namespace moiety::test
