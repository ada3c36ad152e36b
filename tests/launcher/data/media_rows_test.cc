// Rows with media, labels and actions, from their files to batches.
#include <cmath>

#include "runtime/kernels/team.h"
#include "tests/support/data_files.h"
#include "tests/support/media_files.h"

namespace moiety::test {
namespace {

using testing::ElementsAre;
using testing::FieldsAre;
using Overrides = std::vector<std::string>;
constexpr int32_t kNo = kernels::kNone;

std::string grey_file(int level) {
  return pnm_file(2, 2, 1, [&](int, int, int) { return level / 255.0; });
}

int level_of(const MediaItem& item) {
  return static_cast<int>(std::lround((item.values->front() + 1) * 127.5));
}

class MediaRows : public testing::Test {
 protected:
  MediaRows() {
    std::filesystem::create_directory(folder / "media");
    folder.write("media/a.pgm", grey_file(10));
    folder.write("media/é.pgm", grey_file(20));
    folder.write("media/c.wav", tone_file(440, 0.04));
  }

  // An image takes one row, and c.wav two.
  Dataset open(const std::string& contents, Overrides settings = {},
               const std::string& name = "rows.jsonl") const {
    settings.insert(settings.begin(),
                    {"model.image.fusion=NATIVE", "model.image.size=2", "model.image.patch=2",
                     "model.audio.fusion=NATIVE", "model.audio.max_frames=20",
                     "model.heads.classes=4", "model.heads.actions=2", "data.sequence_length=12"});
    return dataset_of(folder.write(name, contents), settings);
  }

  void expect_refused(const std::string& row, const std::string& cause) const {
    const auto read = [&] { open("{\"text\": \"fine\"}\n\n" + row + "\n" + row); };
    EXPECT_THAT(read, is_refused_with("rows.jsonl, line 3: ")) << row;
    EXPECT_THAT(read, is_refused_with(cause)) << row;
  }

  TempFolder folder;
};

TEST_F(MediaRows, MediaInterleaveWithTextAndOnlyTheAnswersTextHasLoss) {
  const Batch batch = open(R"({"prompt": "<image>a<audio>", "text": "b<image>c", "label": 3, )"
                           R"("images": ["media/a.pgm", "media/é.pgm"], "audio": ["media/c.wav"]})"
                           "\n"
                           R"({"prompt": "x<image>", "images": "media/a.pgm", "action": [1, -0.5]})"
                           "\n"
                           R"({"text": "hi", "images": [], "audio": null})")
                          .training_batch({0, 3});
  EXPECT_THAT(batch.tokens, ElementsAre(0, 'a', 0, 0, 'b', 0, 'c', 'x', 0, 'h', 'i'));
  EXPECT_THAT(batch.targets, ElementsAre(kNo, kNo, kNo, 'b', kNo, 'c', 256, kNo, kNo, 'i', 256));
  using enum Modality;
  EXPECT_THAT(batch.modalities, ElementsAre(kImage, kText, kAudio, kAudio, kText, kImage, kText,
                                            kText, kImage, kText, kText));
  EXPECT_THAT(batch.lengths, ElementsAre(7, 2, 2));
  EXPECT_THAT(batch.samples, ElementsAre(0, 1, 2));
  EXPECT_THAT(batch.answers, ElementsAre(FieldsAre(3, 7)));
  ASSERT_EQ(batch.media.size(), 4);
  EXPECT_THAT(batch.media[1].rows, FieldsAre(2, 4));
  EXPECT_EQ(level_of(batch.media[0]), 10);
  EXPECT_EQ(level_of(batch.media[2]), 20);
  EXPECT_THAT(batch.examples,
              ElementsAre(FieldsAre(FieldsAre(0, 7), FieldsAre(0, 4), 3, ElementsAre(), 1),
                          FieldsAre(FieldsAre(7, 9), FieldsAre(7, 9), -1, ElementsAre(1, -0.5), 1),
                          FieldsAre(FieldsAre(9, 11), FieldsAre(9, 11), -1, ElementsAre(), 1)));

  const Batch rest = batch.halves()[1];
  EXPECT_THAT(rest.modalities, ElementsAre(kText, kImage, kText, kText));
  EXPECT_THAT(rest.media.at(0).rows, FieldsAre(1, 2));
  EXPECT_THAT(rest.examples.at(1).prompt, FieldsAre(2, 4));
  EXPECT_THAT(rest.samples, ElementsAre(1, 2));
}

TEST_F(MediaRows, IdsMayStandInForStrings) {
  for (const char* prompt : {R"(["<image>"])", R"("<image>")", "[99]"}) {
    const Batch batch =
        open(concat(R"({"text": [7, 8], "images": ["media/a.pgm"], "prompt": )", prompt, "}"),
             {"data.train.image_token=99"})
            .training_batch({0, 1});
    EXPECT_THAT(batch.tokens, ElementsAre(0, 7));
    EXPECT_THAT(batch.targets, ElementsAre(7, 8));
  }
}

TEST_F(MediaRows, PlainDocumentsAreStillCutIntoWindows) {
  const Batch batch = open(R"({"text": "an <audio> tag, and more"})").training_batch({0, 1});
  EXPECT_EQ(std::string(batch.tokens.begin(), batch.tokens.end()), "an <audio> t");
}

TEST_F(MediaRows, EveryFaultNamesItsRow) {
  const auto with_image = [](const std::string& name) {
    return R"({"prompt": "<image>", "text": "a", "images": [")" + name + "\"]}";
  };
  folder.write("cut.pgm", "P5 2 2 255 a");
  folder.write("empty.pgm", "");
  expect_refused(with_image("none.pgm"), "none.pgm: No such file");
  expect_refused(with_image("cut.pgm"), "cut.pgm: it is a damaged");
  expect_refused(with_image("empty.pgm"), "empty.pgm is empty");
  expect_refused(with_image("media"), "not a regular file");
  expect_refused(with_image("media/c.wav"), "not a JPEG");
  expect_refused(R"({"prompt": "<image><image>", "text": "a", "images": ["media/a.pgm"]})",
                 "<image> placeholders is 2, but \"images\" names 1");
  expect_refused(R"({"prompt": "<audio>", "text": "a"})", "\"audio\" names 0");
  expect_refused(R"({"text": "a", "images": ["media/a.pgm"]})", "placeholders is 0");
  expect_refused(R"({"text": "<image>", "images": [3]})", "not a file's name");
  expect_refused(R"({"text": "a", "label": 4})", "model.heads.classes is 4");
  expect_refused(R"({"text": "a", "label": "cat"})", "not the number of a class");
  expect_refused(R"({"text": "a", "action": [1]})", "model.heads.actions is 2");
  expect_refused(R"({"prompt": "a"})", "no \"text\"");
  expect_refused(R"({"prompt": "a", "text": "b", "image": "media/a.pgm"})", "\"image\" names 1");
  std::vector<Skip> skips;
  open(R"({"prompt": "<audio>", "text": "eleven long", "audio": ["media/c.wav"]})")
      .sequential_batch({0, 1}, 0, &skips);
  EXPECT_THAT(skips.at(0).cause, testing::HasSubstr("data.sequence_length=13"));
  EXPECT_THAT([&] { open(with_image("media/a.pgm"), {"model.image.fusion=OFF"}); },
              is_refused_with("model.image.fusion is OFF"));
}

TEST_F(MediaRows, LongRowsAreSkippedByTheTrueLengthOfTheirClips) {
  const auto row = [](const char* text) {
    return concat(R"({"prompt": "<audio>", "audio": ["media/c.wav"], "text": ")", text, "\"}\n");
  };
  EXPECT_EQ(
      open(row("eleven long") + row("ten, fits."), {"data.train.skip_long_rows=true"}).samples(),
      1);
}

TEST_F(MediaRows, ShardsGiveTheSameBatchesAsJsonl) {
  const Batch expected =
      open(R"({"prompt": "<image>", "text": "cat", "images": ["media/a.pgm"], "label": 2})"
           "\n"
           R"({"prompt": "<audio><image>?<image>", "text": "no", "audio": ["media/c.wav"], )"
           R"("images": ["media/é.pgm", "media/a.pgm"]})")
          .training_batch({0, 2});
  const std::string key = "v1.0/" + std::string(120, 'k') + "é";
  for (const char* format : {"gnu", "pax"}) {
    const std::string shard = tar_file(
        {{"README", "?"},
         {"1.PGM", grey_file(10)},
         {"._1.txt", "?"},
         {"1.txt",
          "\xEF\xBB\xBF"
          "cat\r\n"},
         {"1.cls", "2\n"},
         {key + ".a.pgm", grey_file(10)},
         {key + ".b.pgm", grey_file(20)},
         {key + ".wav", folder.read("media/c.wav")},
         {key + ".json",
          R"({"prompt": "<audio><image>?<image>", "text": "no", "images": ["b.pgm", "a.pgm"]})"}},
        format);
    const Batch batch = open(shard, {}, "shard.tar").training_batch({0, 2});
    EXPECT_EQ(batch.tokens, expected.tokens);
    EXPECT_EQ(batch.targets, expected.targets);
    EXPECT_EQ(batch.examples.at(0).label, 2);
    ASSERT_EQ(batch.media.size(), 4);
    for (size_t i = 0; i < 4; ++i) EXPECT_EQ(*batch.media[i].values, *expected.media[i].values);
  }
}

TEST_F(MediaRows, DamagedShardsAreRefused) {
  const std::string shard =
      tar_file({{"1.pgm", grey_file(1)}, {"1.txt", "a"}, {"2.pgm", "P5"}, {"2.txt", "b"}});
  const auto expect = [&](const std::string& bytes, const char* cause) {
    EXPECT_THAT([&] { open(bytes, {"data.media.max_skipped_share=0"}, "shard.tar"); },
                is_refused_with(cause));
  };
  expect(shard, "shard.tar, sample 2: 2.pgm: it is a damaged");
  expect(shard.substr(0, 2048), "cut short");
  expect(shard.substr(0, 515), "cut short");
  expect(shard.substr(0, 1024) + "?" + shard.substr(1025), "damaged tar file, after 1.pgm");
  expect(tar_file({{"1.pgm", grey_file(1)}}), "sample 1: it has no .txt");
  expect(tar_file({{"1.pgm", "?"}, {"2.pgm", "?"}, {"1.txt", "a"}, {"2.txt", "b"}}),
         "1.txt lies apart from 1.pgm, but a sample's files must be neighbours");
  expect(tar_file({{"1.pgm", grey_file(1)}, {"1.txt", "a"}, {"2.txt", "b"}, {"1.cls", "0"}}),
         "--sort=name");
  expect(tar_file({{"1.txt", "a"}, {"1.TXT", "b"}}), "1.TXT twice");
}

TEST_F(MediaRows, AShardsMalformedSampleAndUnusedMembersAreNamed) {
  const Dataset data = open(tar_file({{"1.pgm", grey_file(1)},
                                      {"2.json", R"({"text": null, "score": NaN})"},
                                      {"2.mp4", "?"},
                                      {"2.pgm", grey_file(2)},
                                      {"2.txt", "b"}}),
                            {}, "shard.tar");
  EXPECT_EQ(level_of(data.training_batch({0, 1}).media.at(0)), 2);
  EXPECT_THAT(warnings_of(data), AllOf(testing::HasSubstr("sample 1: it has no .txt"),
                                       testing::HasSubstr(R"(not use: "score", .mp4)")));
  std::filesystem::resize_file(folder / "shard.tar", 0);
  EXPECT_THAT([&] { data.training_batch({0, 1}); }, is_refused_with("shard.tar changed"));
}

TEST_F(MediaRows, MediaMayBeNamedAsOtherToolsDo) {
  for (const char* media : {R"("image": "media/a.pgm", "audios": ["media/c.wav"])",
                            R"("image": {"path": "media/a.pgm", "bytes": null}, "images": null, )"
                            R"("audio": "media/c.wav")"}) {
    const Dataset data = open(concat(R"({"text": "<image><audio>a", )", media, "}"));
    const Batch batch = data.training_batch({0, 1});
    ASSERT_EQ(batch.media.size(), 2);
    EXPECT_EQ(level_of(batch.media[0]), 10);
    EXPECT_EQ(warnings_of(data), "");
  }
}

TEST_F(MediaRows, AnImageMovesWithoutItsActionOnlyIfThatIsAskedFor) {
  const std::string row = R"({"prompt": "<image>", "images": ["media/a.pgm"], "action": [0, 1]})";
  for (const char* change : {"flip=true", "shift=0.5", "crop=0.5"}) {
    const std::string setting = concat("data.augment.image.", change);
    EXPECT_THAT([&] { open(row, {setting}); }, is_refused_with("cannot move its action"));
    EXPECT_EQ(open(row, {setting, "data.augment.image.keep_actions=true"}).samples(), 1);
  }
  EXPECT_EQ(open(row, {"data.augment.image.hue=0.1"}).samples(), 1);
}

std::string labelled_rows() {
  std::string rows;
  for (int i = 0; i < 18; ++i) rows += concat(R"({"text": "t", "label": )", i < 12 ? 0 : 1, "}\n");
  for (int i = 0; i < 2; ++i) {
    rows += R"({"prompt": "<image>", "text": "i", "images": ["media/a.pgm"], "label": 2})"
            "\n";
  }
  return rows;
}

TEST_F(MediaRows, OversamplingSetsTheSharesOfLabelsAndModalities) {
  const auto expect_shares = [&](Overrides settings, std::array<double, 3> weights) {
    settings.emplace_back("data.shuffle=true");
    const Dataset data = open(labelled_rows(), settings);
    std::array<int, 3> counts{};
    for (const Example& example : data.training_batch({0, 400}).examples)
      ++counts.at(example.label);
    for (size_t label = 0; label < 3; ++label) {
      EXPECT_NEAR(counts[label], 400 * weights[label] / (weights[0] + weights[1] + weights[2]), 6);
    }
    EXPECT_EQ(data.sequential_batch({0, 20}).media.size(), 2);
  };
  expect_shares({}, {12, 6, 2});
  expect_shares({"data.oversample.modality.image=9"}, {12, 6, 18});
  expect_shares({"data.oversample.balance_labels=1"}, {1, 1, 1});
  expect_shares({"data.oversample.labels.label=1", "data.oversample.labels.weight=0"}, {12, 0, 2});
  EXPECT_THAT([&] { open(R"({"prompt": "a", "text": "b"})", {"data.oversample.modality.text=0"}); },
              is_refused_with("weight 0"));
}

TEST_F(MediaRows, LossWeightsFollowTheRowsModality) {
  EXPECT_TRUE(open(labelled_rows()).training_batch({17, 19}).weights.empty());
  const Dataset data = open(labelled_rows(), {"loss.modality.image=3"});
  const Batch batch = data.training_batch({17, 19});
  EXPECT_THAT(batch.weights, ElementsAre(1, 3, 3));
  EXPECT_EQ(batch.examples.at(1).weight, 3);
  EXPECT_TRUE(data.sequential_batch({17, 19}).weights.empty());
}

TEST_F(MediaRows, AugmentationIsTheSameWhateverTheSplitThreadsAndCache) {
  const std::string row = R"({"prompt": "<image>", "text": "i", "images": ["media/a.pgm"]})";
  const std::string jitter = "data.augment.image.brightness=0.5";
  const Batch whole = open(row, {jitter, "data.media.threads=3"}).training_batch({0, 7});
  const Dataset other =
      open(row, {jitter, "data.media.threads=1", "data.media.cache_mib=0"}, "other.jsonl");
  for (int64_t number = 6; number > 0; --number) {
    const auto values = *other.training_batch({number, number + 1}).media.at(0).values;
    EXPECT_EQ(values, *whole.media[number].values);
    EXPECT_NE(values, *whole.media[number - 1].values);
  }
  EXPECT_NE(*open(row, {jitter, "seed=2"}).training_batch({0, 1}).media[0].values,
            *whole.media[0].values);
  EXPECT_EQ(level_of(other.sequential_batch({0, 1}).media.at(0)), 10);
}

TEST_F(MediaRows, TheFingerprintSeesMediaAndLabelsButNotFolders) {
  const auto print = [&](const std::string& image, int label) {
    return open(concat(R"({"prompt": "<image>", "images": [")", image, R"("], "label": )", label,
                       "}"))
        .fingerprints();
  };
  const auto first = print("media/a.pgm", 0);
  EXPECT_EQ(print(folder.write("a.pgm", grey_file(10)), 0), first);
  EXPECT_NE(print("media/a.pgm", 1), first);
  EXPECT_NE(print(folder.write("a.pgm", grey_file(11)), 0), first);
}

}  // namespace
}  // namespace moiety::test
