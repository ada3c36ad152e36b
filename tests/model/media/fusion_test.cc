#include <gmock/gmock.h>

#include <cmath>
#include <numeric>

#include "launcher/job/resolve.h"
#include "launcher/losses/pairs.h"
#include "model/hf/export_choice.h"
#include "tests/support/media_batches.h"

namespace moiety::test {
namespace {

using reference::Rows;

Rows states_of(Rig& rig, const Batch& batch) {
  const Tensor states = rig.model.states(batch);
  return reference::to_rows(download(states), states.width());
}

Prompt part_of(const Batch& row, Range rows) {
  Prompt prompt{{row.tokens.begin() + rows.begin, row.tokens.begin() + rows.end}};
  for (const MediaItem& item : row.media) {
    if (item.rows.begin < rows.begin || item.rows.end > rows.end) continue;
    prompt.media.emplace_back(item).rows = {item.rows.begin - rows.begin,
                                            item.rows.end - rows.begin};
  }
  return prompt;
}

Row last_logits(Rig& rig, const Prompt& prompt) {
  KvCache cache(1, std::ssize(prompt.tokens));
  return download(rig.model.next_logits(std::vector{prompt}, cache));
}

MOIETY_ON_EACH_DEVICE(Fusion);

TEST_P(Fusion, ClosedGatesGiveTheTextModelsLogitsExactly) {
  for (const char* precision : {"precision=FP32", "precision=BF16"}) {
    Rig gated(media_run("GATED", "GATED", {precision, "model.cross_attention.initial_gate=0"}),
              device());
    Rig text(small_run({precision}), device());
    const Batch row = media_row(gated.run.model(), "t.i.aitt", 1);
    const Prompt prompt = part_of(row, {0, row.lengths[0]});
    EXPECT_EQ(last_logits(gated, prompt), last_logits(text, {prompt.tokens}));
    gated.set("layers.1.cross_attention.gate", {0.1});
    EXPECT_NE(last_logits(gated, prompt), last_logits(text, {prompt.tokens}));
  }
}

TEST_P(Fusion, TextSeesEarlierMediaOfItsOwnRowAndNoOthers) {
  for (const config::Run& run : media_runs()) {
    Rig rig(run, device());
    Batch batch = media_batch(run.model(), {"t.a.i.t", "t.t"});
    const Rows before = states_of(rig, batch);
    MediaItem& image = batch.media.back();
    auto values = *image.values;
    values.back() += 1;
    image.values = std::make_shared<std::vector<float>>(values);
    const Rows after = states_of(rig, batch);
    for (int64_t row = 0; row < std::ssize(before); ++row) {
      if (row < image.rows.begin || row >= batch.lengths[0]) {
        EXPECT_EQ(after[row], before[row]) << row;
      } else if (row >= image.rows.end) {
        EXPECT_NE(after[row], before[row]) << row;
      }
    }
  }
}

TEST_P(Fusion, GenerationInPiecesGivesTheLogitsOfAFullPass) {
  for (const config::Run& run : media_runs()) {
    Rig rig(run, device());
    unsettle(rig);
    const Rows head = reference::to_rows(rig.gather(kWeights).at("head"), run.model().width());
    const std::vector rows{media_row(run.model(), "i.a.i..", 1),
                           media_row(run.model(), "..a...", 2)};
    const std::vector states{states_of(rig, rows[0]), states_of(rig, rows[1])};
    const int64_t first = rows[0].lengths[0];
    const int64_t second = rows[1].lengths[0];
    // Media come in later feeds too, and each sequence sits one out.
    const std::vector<std::array<int64_t, 2>> stops{
        {rows[0].media[2].rows.begin, 1}, {first - 2, 1}, {first - 2, second - 1}, {first, second}};
    KvCache cache(2, 64);
    for (const auto& ends : stops) {
      std::vector<Prompt> fed;
      Rows expected;
      for (size_t index = 0; index < 2; ++index) {
        fed.push_back(part_of(rows[index], {cache.lengths[index], ends[index]}));
        if (fed.back().tokens.empty()) continue;
        expected.push_back(reference::linear(states[index][ends[index] - 1], head));
      }
      EXPECT_TRUE(all_close(download(rig.model.next_logits(fed, cache)),
                            reference::flatten(expected), 1e-5));
    }
  }
}

TEST_P(Fusion, RecomputingGivesTheSameBits) {
  const auto plain = media_runs({"memory.recompute=NOTHING", "precision=BF16"});
  const auto saving = media_runs({"memory.recompute=BLOCKS", "precision=BF16"});
  for (size_t index = 0; index < plain.size(); ++index) {
    const auto gradients = [&](const config::Run& run) {
      Rig rig(run, device());
      const Batch batch = media_batch(run.model(), {"i.a..", "a..."});
      EXPECT_TRUE(std::isfinite(rig.trainer.compute_gradients({batch}).grad_norm));
      return rig.gather(kGradients);
    };
    EXPECT_TRUE(gradients(plain[index]) == gradients(saving[index])) << index;
  }
}

TEST(Fusions, MaskedPaddingTakesNoRowsAndPoolingCapsThem) {
  const config::Run run =
      media_run("EARLY", "EARLY", {"model.audio.pad=true", "model.image.connector.pool_to=4"});
  EXPECT_EQ(MediaShape(run.model(), Modality::kImage).rows(0), 4);
  const MediaShape audio(run.model(), Modality::kAudio);
  EXPECT_EQ(audio.patches(3), 6);
  EXPECT_EQ(audio.rows(3), 2);
}

TEST(Fusions, AZeroLastLayerHidesTheMediaAtFirstAndStillLearns) {
  Rig rig(media_run("EARLY", "OFF", {"model.image.encoder.zero_last_layer=true"}));
  Batch batch = media_batch(rig.run.model(), {"ti.."});
  const Rows states = states_of(rig, batch);
  batch.media = media_row(rig.run.model(), "ti..", 9).media;
  EXPECT_EQ(states_of(rig, batch), states);
  rig.trainer.compute_gradients({batch});
  EXPECT_THAT(rig.gather(kGradients).at("image.connector.projector.0.weight"),
              testing::Contains(testing::Ne(0)));
}

// Every other parameter, for each op's own care; and then all that come first, which stay off the
// tape.
TEST(Fusions, FreezingLeavesTheOtherGradientsAsTheyWere) {
  for (const config::Run& run : media_runs()) {
    Rig whole(run);
    const Batch batch = media_batch(run.model(), {"i.a..", "a..."});
    whole.trainer.compute_gradients({batch});
    const Weights expected = whole.gather(kGradients);
    std::vector<Settings> choices{{}, {}, {"embedding", "image", "audio", "layers.0"}};
    for (const Parameter& parameter : whole.model.store.all()) {
      if (parameter.trained) choices[parameter.index % 2].push_back(parameter.name);
    }
    for (const Settings& patterns : choices) {
      config::Run partly = run;
      config::Group& group = *partly.mutable_optimizer()->add_groups();
      group.mutable_match()->Assign(patterns.begin(), patterns.end());
      group.set_frozen(true);
      resolve(partly);
      Rig rig(partly);
      rig.trainer.compute_gradients({batch});
      const Weights gradients = rig.gather(kGradients);
      for (const Parameter& parameter : rig.model.store.all()) {
        const std::string key = parameter.key_of_expert(0);
        ASSERT_EQ(parameter.grad().defined(), parameter.requires_grad()) << key;
        if (!parameter.requires_grad()) continue;
        EXPECT_TRUE(all_close(gradients.at(key), expected.at(key), 1e-5)) << key;
      }
      EXPECT_FALSE(rig.model.store.all()[patterns.front() == "embedding" ? 0 : 1].requires_grad());
    }
  }
}

TEST(Fusions, AnAnswersEmbeddingDoesNotSeeItsMedia) {
  for (const config::Run& run : media_runs({"model.heads.contrastive_width=3"})) {
    Rig rig(run);
    Batch batch = media_batch(run.model(), {"i..", "...", "a.i.."});
    EXPECT_EQ(pairs_in(batch), (std::vector<int64_t>{0, 2}));
    Tape tape(false);
    const PairEmbeddings before = embed_pairs(tape, rig.model, batch);
    batch.media[0].values = batch.media[2].values;
    const PairEmbeddings after = embed_pairs(tape, rig.model, batch);
    EXPECT_EQ(download(after.text.value), download(before.text.value));
    const Row media = download(after.media.value);
    EXPECT_NE(media, download(before.media.value));
    EXPECT_NEAR(std::inner_product(media.begin(), media.end(), media.begin(), 0.0), 2, 1e-5);
  }
}

TEST(Fusions, ExportNamesWhatNoFamilyHolds) {
  for (const std::string setting : {"model.norm.kind=LAYER", "model.norm.placement=POST",
                                    "model.attention.modality_bias=true"}) {
    const ExportChoice choice = choose_export_family(small_run({setting}).model());
    EXPECT_EQ(choice.family, nullptr);
    EXPECT_EQ(choice.explanation, "no Hugging Face family can hold " + setting);
  }
  for (const char* setting :
       {"model.dropout=0.1", "model.audio.fusion=NATIVE", "model.heads.classes=3"})
    EXPECT_NE(choose_export_family(small_run({setting}).model()).family, nullptr);
}

TEST(Fusions, GatesStartShutOnlyToProtectAPretrainedDecoder) {
  const auto gate = [](const char* pretrained, bool zero_last_layer) {
    config::Model model;
    model.set_pretrained(pretrained);
    model.mutable_image()->set_fusion(config::GATED);
    model.mutable_image()->mutable_encoder()->set_zero_last_layer(zero_last_layer);
    resolve_architecture(model);
    return model.cross_attention().initial_gate();
  };
  EXPECT_EQ(gate("", false), 1);
  EXPECT_EQ(gate("folder", false), 0);
  EXPECT_EQ(gate("folder", true), 1);
}

TEST(Fusions, ImpossibleSettingsAreRefusedByName) {
  const std::vector<std::pair<Settings, std::string>> cases{
      {{"model.image.size=8"}, "no model.image.fusion"},
      {{"model.image.fusion=EARLY", "model.image.patch=5"}, "must divide model.image.size"},
      {{"model.image.fusion=EARLY", "model.image.connector.pool_to=8"}, "must be a square"},
      {{"model.image.fusion=GATED", "model.image.encoder.zero_last_layer=true",
        "model.cross_attention.initial_gate=0"},
       "neither gets a gradient"},
      {{"model.audio.fusion=EARLY", "model.audio.encoder.heads=5"},
       "must divide model.audio.encoder.width"},
      {{"model.audio.fusion=EARLY", "model.audio.encoder.pretrained=nowhere"}, "is not a folder"},
      {{"model.activation=GELU"}, "the model has neither"},
      {{"model.norm.shared=true"}, "needs model.norm.placement=SANDWICH"},
      {{"model.heads.language=false"}, "needs model.heads.classes"}};
  for (const auto& each : cases) {
    EXPECT_THAT([&] { small_run(each.first); },
                testing::ThrowsMessage<std::exception>(testing::HasSubstr(each.second)));
  }
}

}  // namespace
}  // namespace moiety::test
