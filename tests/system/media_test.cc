// Training, evaluating and generating on images and clips, with the real program.
#include "tests/support/jobs.h"
#include "tests/support/media_files.h"

namespace moiety::test {
namespace {

using nlohmann::json;

class CommandMediaData : public JobTest {
 protected:
  CommandMediaData() {
    std::string rows;
    for (const int side : {0, 1}) {
      const std::string image = concat(side, ".png");
      const std::string clip = concat(side, ".wav");
      folder.write(image,
                   png_file(6, 6, 3, [&](int x, int, int) { return x / 3 == side ? 1 : 0; }));
      folder.write(clip, tone_file(side == 0 ? 300 : 3000, 0.05, 8000));
      const json common{{"label", side}, {"action", {side, -1}}};
      for (json row :
           {json{{"prompt", "<image>"}, {"text", side == 0 ? "l" : "r"}, {"images", {image}}},
            json{{"prompt", "<audio>"}, {"text", side == 0 ? "lo" : "hi"}, {"audio", {clip}}},
            json{{"prompt", "<image>l<image>"},
                 {"text", side == 0 ? "l" : "r"},
                 {"images", json::array({"0.png", image})}}}) {
        row.update(common);
        rows += row.dump() + "\n";
      }
    }
    folder.write("rows.jsonl", rows + R"({"prompt": "?", "text": "!"})");
    folder.write("run.txtpb", R"(
      device: CPU
      model {
        width: 24 layers: 1 attention { heads: 2 } experts { count: 4 width: 16 }
        image { fusion: NATIVE size: 4 patch: 2 }
        audio { fusion: NATIVE bins: 8 max_frames: 8 }
        heads { classes: 2 actions: 2 pooling: LAST contrastive_width: 8 }
      }
      data {
        train { path: "rows.jsonl" } validation { path: "rows.jsonl" } sequence_length: 12
        augment {
          image { brightness: 0.2 crop: 0.8 keep_actions: true }
          audio { gain_db: 3 delay_frames: 2 }
        }
      }
      train { steps: 6 global_batch: 7 }
      optimizer { learning_rate: 0.01 }
      parallel { threads: 1 }
    )");
  }
};

TEST_F(CommandMediaData, EveryHeadLearnsAndAnswersInEvalAndGenerate) {
  const json last = train("run", {"train.steps=100"}).back();
  for (const char* key :
       {"accuracy", "classifier_accuracy", "media_to_text_recall_1", "text_to_media_recall_1"}) {
    EXPECT_EQ(last.at(concat("validation_", key)), 1) << key;
  }
  EXPECT_LT(last.at("validation_action_error"), 0.1);
  const auto loss = [&](const char* of) {
    return last.at(concat("validation_", of)).get<double>();
  };
  EXPECT_NEAR(loss("loss"),
              (2 * loss("text_loss") + 8 * loss("image_loss") + 6 * loss("audio_loss")) / 16, 1e-9);
  const json scores = json::parse(moiety({"eval", "run", "train.micro_batch=2"}, 3).out);
  for (const auto& [key, value] : last.items()) {
    if (key.starts_with("validation_")) {
      EXPECT_NEAR(scores.at(key), value, 1e-5) << key;
    }
  }

  const Outcome shots =
      moiety({"generate", "run", "--temperature=0", "--prompt=<image>l<image>", "--prompt=<audio>",
              "--image=0.png", "--image=1.png", "--audio=0.wav"},
             2);
  EXPECT_THAT(shots.out, testing::MatchesRegex("<image>l<image>r\nlabel: 1 .*\naction: .*\n---\n"
                                               "<audio>lo\nlabel: 0 .*"))
      << shots.err;
  const json answer =
      json::parse(moiety({"generate", "run", "--prompt-ids=<audio>", "--audio=1.wav", "--json",
                          "--max-tokens=2", "--temperature=0"})
                      .out);
  EXPECT_EQ(answer.at("prompt_ids"), json{"<audio>"});
  EXPECT_EQ(answer.at("ids"), (json{104, 105}));
  EXPECT_GT(answer.at("probabilities").at(1), 0.9);
  EXPECT_NEAR(answer.at("action").at(0), 1, 0.15);
  expect_one_error(moiety({"generate", "run", "--prompt=a", "--image=0.png"}), 2,
                   "--image names 1");
}

TEST_F(CommandMediaData, NeitherTheLayoutNorAResumeChangesAugmentedTraining) {
  const Words recipe{"loss.modality.audio=2", "data.oversample.modality.text=2.5",
                     "optimizer.schedule=CONSTANT"};
  const auto whole = train("whole", recipe);
  const auto spread = train("spread", recipe + Words{"train.micro_batch=1"}, 3);
  for (const char* key : {"loss", "contrastive_loss", "grad_norm"}) {
    const double expected = whole.at(2).at(key);
    EXPECT_NEAR(spread.at(2).at(key), expected, 1e-4 * expected) << key;
  }
  train("resumed", recipe + Words{"train.steps=3"});
  train("resumed", recipe);
  expect_same_bits("resumed", "whole");
}

// Every thread of a run is at work here, so the sanitizers' builds run this too.
TEST_F(CommandMediaData, BackgroundSavesEvaluationAndDecodingThreadsChangeNoBit) {
  const Words busy{"checkpoint.every=1",  "checkpoint.keep=2",    "train.eval_every=2",
                   "train.micro_batch=3", "data.media.threads=3", "optimizer.schedule=CONSTANT"};
  const Words calm{"checkpoint.background=false", "train.eval_every=0", "data.media.threads=1"};
  for (const int ranks : {0, 2}) {
    const std::string output = concat("busy-", ranks);
    train(output, busy + Words{"train.steps=3"}, ranks);
    train(output, busy, ranks);
    train("calm" + output, busy + calm, ranks);
    expect_same_bits(output, "calm" + output);
  }
}

TEST_F(CommandMediaData, IfNoRowMayBeSkippedADamagedFileThatOneRankMeetsLaterStopsAll) {
  folder.write("1.wav", "RIFF");
  expect_one_error(run("run", {"data.media.max_skipped_share=0"}, 2), 2,
                   "rows.jsonl, line 5: .*1.wav");
}

}  // namespace
}  // namespace moiety::test
