#include <cmath>
#include <numeric>

#include "tests/support/rig.h"

namespace moiety::test {
namespace {

using reference::Row;
using Settings = std::vector<std::string>;

// tests/python holds the settings that are not here to transformers.
const std::vector<Settings>& architectures() {
  static const std::vector<Settings> kAll{
      {"loss.diversity=0.5"},
      {"model.tie_embeddings=true", "model.attention.qk_norm=PER_HEAD", "model.attention.window=4",
       "model.attention.full_layers=1", "model.router.scoring=SIGMOID", "model.layers=3",
       "model.dense.layers=0", "model.experts.shared_width=9", "model.embedding_scale=3",
       "model.residual_scale=0.4", "model.attention.scale=0.7", "model.logit_divisor=1.5"},
      {"model.attention.qk_norm=ALL_HEADS", "model.attention.qkv_bias=true",
       "model.attention.output_bias=true", "model.attention.rope_theta=100",
       "model.router.renormalize=false", "model.router.capacity_factor=0.9", "loss.diversity=0.5",
       "model.experts.shared_width=5", "model.experts.shared_gate=true"},
      {"model.router.top_k=1", "loss.diversity=0.5", "model.router.bias_rate=0"},
      {"model.experts.count=0"}};
  return kAll;
}

// Norm weights and biases start at 1 or 0, where mistakes would hide.
void randomize_vectors(const Rig& rig) {
  uint64_t seed = 0;
  for (const Parameter& parameter : rig.model.store.all()) {
    if (parameter.shape.size() > 1 || parameter.of_experts()) continue;
    rig.set(parameter.name,
            reference::add(Row(parameter.size(), parameter.constant),
                           reference::random_values(parameter.size(), ++seed, 0.1)));
  }
}

double total_loss(const config::Run& run, const reference::Weights& weights, const Batch& batch) {
  auto terms = reference::run_model(run.model(), weights, batch).terms;
  const config::Loss& loss = run.loss();
  return terms["lm_loss"] + loss.balance() * terms["balance_loss"] +
         loss.importance() * terms["importance_loss"] + loss.diversity() * terms["diversity_loss"] +
         loss.router_diversity() * terms["router_diversity_loss"] + loss.z() * terms["z_loss"];
}

void expect_gradients_match(const Rig& rig, const Batch& batch) {
  const reference::Weights weights = rig.gather(kWeights);
  for (const auto& [key, gradient] : rig.gather(kGradients)) {
    if (key.find("experts.") != std::string::npos && key.find("experts.2") == std::string::npos)
      continue;
    const Row direction = reference::random_values(std::ssize(gradient), 9);
    const auto moved = [&, &name = key](double step) {
      reference::Weights shifted = weights;
      shifted[name] = reference::add(shifted[name], direction, step);
      return total_loss(rig.run, shifted, batch);
    };
    const auto dot = [](const Row& a, const Row& b) {
      return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
    };
    EXPECT_NEAR(dot(gradient, direction), (moved(1e-6) - moved(-1e-6)) / 2e-6,
                1e-5 * std::sqrt(dot(gradient, gradient)) + 1e-8)
        << key;
  }
}

MOIETY_ON_EACH_DEVICE(Decoder);

TEST_P(Decoder, LossesLoadAndGradientsMatchTheReference) {
  for (const Settings& settings : architectures()) {
    SCOPED_TRACE(testing::PrintToString(settings));
    Rig rig(small_run(settings), device());
    randomize_vectors(rig);
    const Samples samples = random_samples(rig.run, {11, 1, 6}, 1);
    const StepReport report = rig.gradients(samples);
    const reference::Weights weights = rig.gather(kWeights);
    auto expected = reference::run_model(rig.run.model(), weights, batch_of(samples));
    EXPECT_GE(report.terms.size(), 5U);
    for (const auto& [key, value] : report.terms)
      EXPECT_TRUE(all_close({value}, {expected.terms[key]}, 1e-5)) << key;
    EXPECT_NEAR(report.loss, total_loss(rig.run, weights, batch_of(samples)), 1e-5);
    EXPECT_EQ(report.expert_tokens, expected.expert_tokens);
    expect_gradients_match(rig, batch_of(samples));
  }
}

TEST_P(Decoder, CachedGenerationMatchesTheWholeSequence) {
  Rig rig(small_run(architectures()[1]), device());
  randomize_vectors(rig);
  const Samples samples = random_samples(rig.run, {24, 9}, 2);
  const Batch whole = batch_of(samples);
  const reference::Rows logits =
      reference::run_model(rig.run.model(), rig.gather(kWeights), whole).logits;
  KvCache cache(2, 24);
  std::array<int64_t, 2> fed{};
  for (const auto& counts : std::vector<std::array<int64_t, 2>>{{19, 2}, {1, 1}, {0, 5}, {4, 1}}) {
    std::vector<Prompt> tokens;
    reference::Rows expected;
    for (size_t i = 0; i < 2; ++i) {
      tokens.push_back({{samples[i].begin() + fed[i], samples[i].begin() + fed[i] + counts[i]}});
      fed[i] += counts[i];
      if (counts[i] > 0) expected.push_back(logits[i * 24 + fed[i] - 1]);
    }
    EXPECT_TRUE(all_close(download(rig.model.next_logits(tokens, cache)),
                          reference::flatten(expected), 1e-5));
  }
}

TEST_P(Decoder, CachesAndStatesGenerateWhatTrainingSees) {
  Settings windowed = kLikeDeepSeek;
  windowed.insert(windowed.end(),
                  {"model.attention.window=5", "model.attention.latent.query_rank=0"});
  for (const Settings& settings : {kLikeDeepSeek, windowed, kLikeGptOss, kLikeQwen35, kLikeNemotron,
                                   kLikeGlm5, kLikeLongCat}) {
    Rig rig(small_run(settings), device());
    randomize_vectors(rig);
    const Samples samples = random_samples(rig.run, {13, 9}, 2);
    const Tensor states = rig.model.states(batch_of(samples));
    KvCache cache(2, 13);
    std::array<int32_t, 2> fed{};
    for (const auto& counts : std::vector<std::array<int32_t, 2>>{{8, 0}, {1, 3}, {0, 1}, {4, 5}}) {
      std::vector<Prompt> tokens;
      std::vector<int32_t> rows;
      for (int32_t i = 0; i < 2; ++i) {
        tokens.push_back({{samples[i].begin() + fed[i], samples[i].begin() + fed[i] + counts[i]}});
        fed[i] += counts[i];
        if (counts[i] > 0) rows.push_back(i * 13 + fed[i] - 1);
      }
      EXPECT_TRUE(all_close(download(rig.model.next_logits(tokens, cache)),
                            download(rig.model.decoder.head().logits(states, rows)), 1e-5));
    }
  }
}

TEST(LatentAttention, CachesOnlyTheLatentAndTheSharedKey) {
  const config::Run run = small_run(kLikeDeepSeek);
  EXPECT_EQ(ModelOutline(run.model()).decoder.cost({.with_backward = false}).cache,
            run.model().layers() * (7 + 4) * kWord);
}

TEST(Recurrence, GenerationKeepsAStateWhoseSizeIsFixed) {
  const config::Run run = small_run({"model.layers=1", "model.recurrence.layers=0"});
  const Cost cost = ModelOutline(run.model()).decoder.cost({.with_backward = false});
  EXPECT_EQ(cost.cache, 0);
  EXPECT_GT(cost.state, 0);
}

TEST_P(Decoder, TheSelectionBiasHoldsRealExpertsToTheirBudget) {
  for (const double budget : {0.6, 1.7}) {
    Rig rig(small_run({"model.experts.identity=3", concat("model.router.budget=", budget),
                       "model.router.bias_rate=0.02", "optimizer.learning_rate=0"}),
            device());
    constexpr int kSteps = 40;
    double mean = 0;
    for (int step = 1; step <= kSteps; ++step) {
      const StepReport report = rig.step(random_samples(rig.run, {32}, step), step);
      const double found =
          std::map(report.extras.begin(), report.extras.end()).at("experts_per_token");
      double rows = 0;
      for (const std::vector<int64_t>& layer : report.expert_tokens)
        rows += real(std::reduce(layer.begin(), layer.end()));
      EXPECT_NEAR(rows, found * 32 * real(std::ssize(report.expert_tokens)), 1e-9);
      EXPECT_EQ(report.dropped, 0);
      if (2 * step > kSteps) mean += 2 * found / kSteps;
    }
    EXPECT_NEAR(mean, budget, 0.1);
  }
}

TEST(MultiTokenPrediction, StaysWithinDocumentsAndKeepsTheirMasks) {
  Batch batch;
  batch.lengths.push_back(0);
  batch.pack_answer(std::vector{1, 2, 3, 4, 5}, 3);
  batch.pack_answer(std::vector{6, 7}, 1);
  EXPECT_EQ(batch.ahead(1).tokens, (std::vector{2, 3, 4, 5, 7}));
  EXPECT_EQ(batch.ahead(1).targets, (std::vector{-1, 4, 5, -1, -1}));
  EXPECT_EQ(batch.ahead(2).tokens, (std::vector{3, 4, 5, 0, 0}));
  EXPECT_EQ(batch.ahead(2).targets, (std::vector{4, 5, -1, -1, -1}));
}

TEST_P(Decoder, Bf16LearnsAsFp32Does) {
  const auto losses = [&](const char* precision) {
    Rig rig(small_run({precision, "optimizer.learning_rate=0.01", "loss.diversity=0.1"}), device());
    Row result;
    for (int step = 1; step <= 6; ++step) {
      result.push_back(rig.step(random_samples(rig.run, {20, 20}, 3), step).loss);
    }
    return result;
  };
  const Row exact = losses("precision=FP32");
  EXPECT_LT(exact.back(), 0.7 * exact.front());
  EXPECT_TRUE(all_close(losses("precision=BF16"), exact, 0.02));
}

TEST_P(Decoder, MasterWeightsKeepUpdatesTooSmallForBf16) {
  Rig rig(small_run({"precision=BF16", "optimizer.learning_rate=1e-6", "optimizer.weight_decay=0",
                     "optimizer.schedule=CONSTANT"}),
          device());
  const Row before = rig.gather(kWeights).at("head");
  rig.step(random_samples(rig.run, {8}, 4));
  EXPECT_NEAR(std::abs(rig.gather(kWeights).at("head")[0] - before[0]), 1e-6, 1e-7);
}

TEST_P(Decoder, OnlyMatricesDecay) {
  const auto after_a_step = [&](const char* decay) {
    Rig rig(small_run({decay}), device());
    rig.step(random_samples(rig.run, {4}, 5));
    return rig.gather(kWeights);
  };
  const reference::Weights with = after_a_step("optimizer.weight_decay=1");
  const reference::Weights without = after_a_step("optimizer.weight_decay=0");
  EXPECT_EQ(with.at("final_norm"), without.at("final_norm"));
  EXPECT_NE(with.at("head"), without.at("head"));
}

}  // namespace
}  // namespace moiety::test
