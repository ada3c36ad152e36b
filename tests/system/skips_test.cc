// Rows that cannot be used are skipped alike in any layout, counted, named, and limited.
#include <set>

#include "tests/support/data_files.h"
#include "tests/support/jobs.h"

namespace moiety::test {
namespace {

using testing::HasSubstr;

class CommandSkips : public JobTest {
 protected:
  CommandSkips() {
    write_rows("rows.jsonl", 20, {10});
    folder.write("run.txtpb", R"(
      device: CPU
      model {
        width: 16 layers: 1 attention { heads: 2 } experts { count: 4 width: 16 }
        image { fusion: NATIVE size: 2 patch: 2 }
      }
      data { train { path: "rows.jsonl" } sequence_length: 8 }
      train { steps: 8 global_batch: 5 }
      optimizer { schedule: CONSTANT }
      parallel { threads: 1 }
    )");
  }

  // Row n is on line n, and its image has the level n.
  std::string write_rows(const std::string& name, int count, const std::set<int>& damaged) const {
    std::string rows;
    for (int row = 1; row <= count; ++row) {
      const std::string image = concat(name, row, ".pgm");
      folder.write(image, concat("P2 1 1 255 ", damaged.contains(row) ? "" : std::to_string(row)));
      rows += concat(R"({"prompt": "<image>", "text": "a", "images": [")", image, "\"]}\n");
    }
    return folder.write(name, rows);
  }

  static Dataset open(const std::string& path, const Words& settings = {}) {
    return dataset_of(
        path,
        Words{"model.image.fusion=NATIVE", "model.image.size=2", "model.image.patch=2"} + settings);
  }
};

TEST_F(CommandSkips, AnotherRowStandsInAndTheRestKeepTheirPlaces) {
  const Batch clean = open(write_rows("clean.jsonl", 20, {})).training_batch({0, 40});
  std::vector<Skip> skips;
  const Dataset data = open(folder / "rows.jsonl", {"data.media.threads=3"});
  const Batch batch = data.training_batch({0, 40}, &skips);
  EXPECT_THAT(skips,
              testing::ElementsAre(testing::FieldsAre(9, HasSubstr("10.pgm: it is a damaged")),
                                   testing::Field(&Skip::number, 29)));
  EXPECT_EQ(batch.samples, clean.samples);
  for (int64_t number = 0; number < 40; ++number) {
    const std::vector<float>& pixels = *batch.media.at(number).values;
    EXPECT_EQ(pixels == *clean.media[number].values, number % 20 != 9) << number;
    EXPECT_EQ(pixels, *data.training_batch({number, number + 1}).media.at(0).values);
  }
  EXPECT_EQ(data.sequential_batch({0, 20}).lengths.size(), 19);
}

TEST_F(CommandSkips, StartUpPassesOverOneBadFileButNotManyOrAll) {
  const std::string path = write_rows("first.jsonl", 20, {1});
  EXPECT_EQ(open(path).samples(), 20);
  EXPECT_THAT([&] { open(path, {"data.media.max_skipped_share=0"}); }, is_refused_with("line 1: "));
  std::filesystem::remove(folder / "first.jsonl20.pgm");
  EXPECT_THAT([&] { open(path); }, is_refused_with("media of 2 in 20 rows"));
  EXPECT_EQ(open(path, {"data.media.max_skipped_share=0.1"}).samples(), 20);
  EXPECT_THAT([&] { open(write_rows("all.jsonl", 2, {1, 2})); }, is_refused_with("None of the"));
}

TEST_F(CommandSkips, NeitherTheLayoutNorAResumeChangesStepsOrCounts) {
  write_rows("held.jsonl", 7, {6});
  for (const char* name : {"rows.jsonl", "held.jsonl"}) folder.write(name, folder.read(name) + "{");
  const Words recipe{"data.validation.path=held.jsonl", "train.eval_every=2"};
  const Outcome spread = run("spread", recipe + Words{"train.micro_batch=1"}, 3);
  ASSERT_EQ(spread.status, 0) << spread.err;
  for (const char* row : {"rows.jsonl, line 10: ", "held.jsonl, line 6: ", "rows.jsonl, line 21: ",
                          "held.jsonl, line 8: "}) {
    EXPECT_THAT(spread.err, testing::ContainsRegex(concat("warning: skipping [^ ]*", row)));
    EXPECT_EQ(spread.err.find(row), spread.err.rfind(row));
  }
  const auto whole = train("whole", recipe);
  train("resumed", recipe + Words{"train.steps=4"});
  train("resumed", recipe);
  expect_same_bits("resumed", "whole");
  for (const auto& lines : {metrics("spread"), metrics("resumed")}) {
    for (size_t step = 0; step < whole.size(); ++step) {
      EXPECT_EQ(lines.at(step).value("skipped_rows", 0), whole[step].value("skipped_rows", 0));
      EXPECT_NEAR(lines[step].at("loss"), whole[step].at("loss"), 1e-4);
    }
    EXPECT_NEAR(lines.back().at("validation_loss"), whole.back().at("validation_loss"), 1e-4);
    EXPECT_EQ(lines.back().at("skipped_rows"), 2);
    for (const char* key :
         {"malformed_rows", "skipped_validation_rows", "malformed_validation_rows"}) {
      EXPECT_EQ(lines.back().at(key), 1) << key;
    }
  }
  const auto scores = nlohmann::json::parse(moiety({"eval", "whole"}).out);
  EXPECT_EQ(scores.at("skipped_validation_rows"), 1);
  EXPECT_EQ(scores.at("tokens"), 6 * 2);
}

TEST_F(CommandSkips, PastTheShareAJobStopsAtTheSameStepEvenIfResumed) {
  write_rows("rows.jsonl", 20, {7, 18});
  const Words recipe{"data.shuffle=false"};
  for (const int ranks : {2, 0}) {
    expect_one_error(run("run", recipe, ranks), 2, "line 18: .*damaged.* 2 in 20 rows");
    EXPECT_EQ(metrics("run").size(), 3);
    EXPECT_THAT(checkpoints("run"), testing::Contains("step-00000003"));
  }
  EXPECT_EQ(
      train("run", recipe + Words{"data.media.max_skipped_share=0.1"}).back().at("skipped_rows"),
      4);
  write_rows("clean.jsonl", 20, {});
  expect_one_error(
      run("other", {"data.train.path=clean.jsonl", "data.validation.path=rows.jsonl"}, 2), 2,
      "line 7: .* 2 in 20 rows");
}

TEST_F(CommandSkips, AFileThatIsOverwrittenUnderAJobEndsItWithItsStepsSaved) {
  Process job = start_long_run("run", moiety_on(2));
  wait_for_step("run", 2);
  std::filesystem::resize_file(folder / "rows.jsonl", 0);
  expect_one_error(job.wait(), 2, "rows.jsonl changed while it was in use");
  EXPECT_EQ(std::stoul(checkpoints("run").back().substr(5)), metrics("run").size());
}

TEST_F(CommandSkips, ARowThatIsDrawnOftenCountsOnceTowardsTheShare) {
  folder.write("rows.jsonl",
               folder.read("rows.jsonl") +
                   R"({"prompt": "<image>", "text": "a", "images": ["none.pgm"], "label": 1})");
  folder.write("rows.jsonl10.pgm", "P2 1 1 255 10");
  const auto lines =
      train("run", {"data.oversample.labels.label=1", "data.oversample.labels.weight=10"});
  EXPECT_GT(lines.back().at("skipped_rows"), 7);
}

}  // namespace
}  // namespace moiety::test
