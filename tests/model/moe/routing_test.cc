// Faults that other MoE trainers have shipped, as far as one rank can show them.
#include <gmock/gmock.h>

#include <cmath>

#include "runtime/ops/router_losses.h"
#include "tests/support/files.h"
#include "tests/support/rig.h"

namespace moiety::test {
namespace {

using reference::Row;
using testing::Each;
using testing::ElementsAre;

double balance_of(Device& device, const Row& logits, int k) {
  Tape tape(false);
  const ops::Routing routing =
      ops::route(tape, Var(upload(device, logits, {1, std::ssize(logits)})), {k});
  const auto term = [&] { return LossTerm{Tensor::zeros(device, DType::kF64, {1})}; };
  const ops::RouterLossTerms terms{term(), term(), term()};
  ops::router_losses(tape, routing, ops::Sequences(device, {1}), terms);
  return terms.balance.total.to_host<double>()[0];
}

// Every token then has the same state in every layer: all ones.
void make_states_constant(const Rig& rig) {
  for (const auto& [key, values] : rig.gather(kWeights)) {
    if (key == "embedding") rig.set(key, Row(values.size(), 1));
    if (key.ends_with("output") || key.ends_with("down")) rig.set(key, Row(values.size()));
  }
}

void set_logits(const Rig& rig, int layer, const Row& logits) {
  const int64_t width = rig.run.model().width();
  Row weight(logits.size() * width);
  for (size_t expert = 0; expert < logits.size(); ++expert) weight[expert * width] = logits[expert];
  rig.set(concat("layers.", layer, ".router.weight"), weight);
}

MOIETY_ON_EACH_DEVICE(Routing);

TEST_P(Routing, UniformRouterHasBalanceOneWhateverTopK) {
  EXPECT_NEAR(balance_of(device(), Row(64), 8), 1, 1e-5);
}

TEST_P(Routing, BalanceAppliesSoftmaxOnce) {
  const double rest = std::log(0.1);
  EXPECT_NEAR(balance_of(device(), {std::log(0.7), rest, rest, rest}, 1), 2.8, 1e-5);
}

TEST_P(Routing, LayersCollapsedOnOppositeExpertsDoNotCancel) {
  Rig rig(small_run({"model.experts.count=2", "model.router.top_k=1"}), device());
  make_states_constant(rig);
  set_logits(rig, 0, {30, 0});
  set_logits(rig, 1, {0, 30});
  const StepReport report = rig.gradients(random_samples(rig.run, {6}, 1));
  EXPECT_THAT(report.expert_tokens, ElementsAre(ElementsAre(6, 0), ElementsAre(0, 6)));
  EXPECT_THAT(report.term("balance_loss"), testing::Optional(testing::DoubleNear(2, 1e-5)));
}

TEST_P(Routing, RouterTellsNearTiesApartInBf16) {
  Rig rig(small_run({"precision=BF16", "model.experts.count=2", "model.router.top_k=1"}), device());
  make_states_constant(rig);
  set_logits(rig, 0, {1.000, 1.001});
  EXPECT_THAT(rig.gradients(random_samples(rig.run, {6}, 1)).expert_tokens[0], ElementsAre(0, 6));
}

TEST_P(Routing, PaddingCountsNowhere) {
  const config::Run run = small_run({"loss.diversity=0.1", "model.router.capacity_factor=1"});
  Samples samples = random_samples(run, {9, 5}, 1);
  Rig plain(run, device());
  const StepReport expected = plain.gradients(samples);
  for (auto& sample : samples) sample.resize(sample.size() + 50, kPadding);
  samples.emplace_back(50, kPadding);
  Rig padded(run, device());
  const StepReport report = padded.gradients(samples);
  EXPECT_EQ(report.terms, expected.terms);
  EXPECT_EQ(report.expert_tokens, expected.expert_tokens);
  EXPECT_EQ(padded.gather(kGradients), plain.gather(kGradients));
}

TEST_P(Routing, TopOneRouterLearnsFromTheLanguageLoss) {
  Rig rig(small_run({"model.router.top_k=1", "loss.balance=0", "loss.importance=0", "loss.z=0",
                     "loss.router_diversity=0"}),
          device());
  rig.gradients(random_samples(rig.run, {9}, 1));
  EXPECT_GT(std::ranges::max(rig.gather(kGradients).at("layers.0.router.weight")), 1e-4);
}

TEST(RouterSettings, TopOneThatCannotLearnIsRefused) {
  EXPECT_THAT(
      [] {
        small_run({"model.router.top_k=1", "model.router.renormalize=true", "loss.balance=0",
                   "loss.importance=0", "loss.z=0"});
      },
      is_refused_with("model.router.renormalize=false"));
}

TEST_P(Routing, StarvedExpertHasExactlyZeroGradient) {
  Rig rig(small_run(), device());
  rig.set("layers.0.router.selection_bias", {0, 0, -9, 0, 0, 0, 0});
  EXPECT_EQ(rig.gradients(random_samples(rig.run, {15}, 1)).expert_tokens[0][2], 0);
  const reference::Weights gradients = rig.gather(kGradients);
  EXPECT_THAT(gradients.at("layers.0.experts.2.up"), Each(0));
  EXPECT_THAT(gradients.at("layers.0.experts.2.down"), Each(0));
}

TEST_P(Routing, BiasMovesAgainstTheLoadBeforeDropping) {
  Rig rig(small_run({"model.experts.count=4", "model.router.top_k=2", "model.router.bias_rate=0.25",
                     "model.router.capacity_factor=0.5"}),
          device());
  make_states_constant(rig);
  set_logits(rig, 0, {0, 5, 4, 0});
  const StepReport report = rig.step(random_samples(rig.run, {8}, 1));
  EXPECT_THAT(report.expert_tokens[0], ElementsAre(0, 2, 2, 0));
  EXPECT_EQ(report.dropped, 0.75);
  EXPECT_THAT(rig.gather(kWeights).at("layers.0.router.selection_bias"),
              ElementsAre(0.25, -0.25, -0.25, 0.25));
}

TEST_P(Routing, NaNScoresChooseNothing) {
  Tape tape(false);
  const Var logits(upload(device(), Row(12, 0), {1, 12}));
  const Tensor bias = upload(device(), Row(12, NAN), {12});
  EXPECT_THAT(ops::route(tape, logits, {2, false, true, bias}).choices.to_host<int32_t>(),
              Each(-1));
}

TEST_P(Routing, TopEightRepeatsBitForBit) {
  const config::Run run =
      small_run({"model.experts.count=10", "model.router.top_k=8", "model.layers=1"});
  const auto gradients = [&] {
    Rig rig(run, device());
    rig.gradients(random_samples(run, {12, 12}, 1));
    return rig.gather(kGradients);
  };
  const reference::Weights first = gradients();
  for (int repeat = 0; repeat < 100; ++repeat) ASSERT_EQ(gradients(), first);
}

}  // namespace
}  // namespace moiety::test
