#include "tests/support/data_files.h"
#include "tests/support/jobs.h"

namespace moiety::test {
namespace {

using nlohmann::json;
using testing::ElementsAre;
using testing::HasSubstr;

class CommandResume : public JobTest {
 protected:
  void copy_run(const std::filesystem::path& from, const std::string& to) const {
    std::filesystem::remove_all(folder / to);
    std::filesystem::copy(folder / from, folder / to, std::filesystem::copy_options::recursive);
  }

  // The first half of a run of eight steps.
  const Words half{"train.steps=4", "optimizer.schedule_steps=8"};
};

TEST_F(CommandResume, TenStepsAndTenMoreInBf16GiveTheBitsOfTwenty) {
  const Words settings{"precision=BF16", "parallel.expert=2", "optimizer.schedule_steps=20"};
  train("unbroken", settings + Words{"train.steps=20"}, 3);
  train("run", settings + Words{"train.steps=10"}, 3);
  EXPECT_THAT(run("run", settings + Words{"train.steps=20"}, 3).out,
              HasSubstr("resuming after step 10"));
  expect_same_bits("run", "unbroken");
}

TEST_F(CommandResume, OnFourTwoThreeAndOneRanksItTakesTheSameSteps) {
  const Words settings{"train.global_batch=12", "optimizer.schedule_steps=16"};
  const std::vector<json> expected = train("unbroken", settings + Words{"train.steps=16"});
  int steps = 0;
  for (const int ranks : {4, 2, 3, 1}) {
    train("run", settings + Words{concat("train.steps=", steps += 4)}, ranks);
  }
  const std::vector<json> resumed = metrics("run");
  ASSERT_EQ(resumed.size(), 16U);
  double worst = 0;
  for (size_t step = 0; step < 16; ++step) {
    for (const char* key : {"step", "loss", "grad_norm"}) {
      worst = std::max(
          worst,
          std::abs(resumed[step][key].get<double>() / expected[step][key].get<double>() - 1));
    }
  }
  EXPECT_LT(worst, 1e-4);
  RecordProperty("largest_relative_difference", concat(worst));
}

TEST_F(CommandResume, AnotherBatchSizeGoesOnFromTheNextSample) {
  const Words frozen{"optimizer.learning_rate=0", "model.router.bias_rate=0"};
  const json expected = train("large", frozen + Words{"train.global_batch=6", "train.steps=3"})[2];
  train("run", frozen + Words{"train.global_batch=3", "train.steps=4"});
  EXPECT_EQ(train("run", frozen + Words{"train.global_batch=6", "train.steps=5"})[4]["lm_loss"],
            expected["lm_loss"]);
}

TEST_F(CommandResume, MoreStepsKeepTheScheduleUnlessItIsSetAnew) {
  const double last_rate = train("run").back()["learning_rate"];
  EXPECT_EQ(train("run", {"train.steps=9"}).back()["learning_rate"], last_rate);
  const double raised =
      train("run", {"train.steps=10", "optimizer.schedule_steps=40"}).back()["learning_rate"];
  EXPECT_GT(raised, 5 * last_rate);
  EXPECT_NEAR(train("run", {"train.steps=11"}).back()["learning_rate"], raised, raised / 10);
}

TEST_F(CommandResume, AFinishedRunIsLeftAlone) {
  train("run");
  const std::string before = folder.read("run/metrics.jsonl") + folder.read("run/config.txtpb");
  const Outcome outcome = run("run", {"train.steps=5"});
  EXPECT_EQ(outcome.status, 0);
  EXPECT_THAT(outcome.out, HasSubstr("nothing to do"));
  EXPECT_EQ(folder.read("run/metrics.jsonl") + folder.read("run/config.txtpb"), before);
}

TEST_F(CommandResume, OnlyTheLastFewCheckpointsStay) {
  train("few", {"checkpoint.every=1"});
  EXPECT_THAT(checkpoints("few"), ElementsAre("step-00000006", "step-00000007", "step-00000008"));
  train("all", {"checkpoint.every_s=1e-9", "checkpoint.keep=0", "checkpoint.background=false"});
  EXPECT_EQ(checkpoints("all").size(), 8U);
  expect_same_bits("all", "few");
}

TEST_F(CommandResume, ADamagedCheckpointIsNamedAndSetAsideAndTheOneBeforeIsUsed) {
  train("unbroken");
  train("whole", half + Words{"checkpoint.every=2"});
  const std::vector<std::pair<std::string, std::function<void(const std::string&)>>> damages{
      {"model.safetensors", [](const std::string& path) { flip_bit(path, 60'000); }},
      {"means.safetensors", [](const std::string& path) { flip_bit(path, 3); }},
      {"variances.safetensors", [](const auto& path) { std::filesystem::resize_file(path, 999); }},
      {"variances.safetensors", [](const std::string& path) { std::filesystem::remove(path); }},
      {"manifest.txtpb", [](const std::string& path) { flip_bit(path, 26); }},
      {"manifest.txtpb", [](const std::string& path) { std::filesystem::resize_file(path, 0); }}};
  for (const auto& [file, damage] : damages) {
    copy_run("whole", "run");
    damage(folder / ("run/checkpoints/step-00000004/" + file));
    const Outcome outcome = run("run");
    EXPECT_THAT(outcome.err, HasSubstr("step-00000004/" + file + " is damaged"));
    EXPECT_THAT(outcome.out, HasSubstr("resuming after step 2"));
    EXPECT_THAT(checkpoints("run"),
                ElementsAre("damaged-step-00000004", "step-00000002", "step-00000008"));
    expect_same_bits("run", "unbroken");
  }
}

TEST_F(CommandResume, ARunThatOnceSavedNeverStartsFromNothing) {
  train("run", half);
  const std::string log = folder.read("run/metrics.jsonl");
  flip_bit(folder / "run/checkpoints/step-00000004/model.safetensors", 60'000);
  expect_one_error(run("run", {}, 2), 2, "no sound checkpoint.*model.safetensors is damaged");
  expect_one_error(moiety({"eval", "run"}), 2, "model.safetensors is damaged");
  EXPECT_THAT(checkpoints("run"), ElementsAre("step-00000004"));
  std::filesystem::remove_all(folder / "run/checkpoints");
  expect_one_error(run("run"), 2, "once held a checkpoint");
  EXPECT_EQ(folder.read("run/metrics.jsonl"), log);
}

TEST_F(CommandResume, AChangedArchitectureOrDataSetIsRefusedWithTheDifference) {
  train("run", half);
  const std::string before = folder.read("run/metrics.jsonl") + folder.read("run/config.txtpb");
  folder.write("other.txt", folder.read("train.txt") + "more");
  expect_one_error(run("run", {"model.width=32"}, 2), 2, "model.width: 24 -> 32");
  expect_one_error(run("run", {"model.router.top_k=3"}), 2, "model.router.top_k: 2 -> 3");
  expect_one_error(run("run", {"data.train.path=other.txt"}), 2, "train.txt .* -> .*other.txt");
  expect_one_error(run("run", {"data.train.1.path=other.txt"}), 2, "added: data.train");
  expect_one_error(run("run", {"data.sequence_length=10"}), 2, "sequence_length: 20 -> 10");
  expect_one_error(run("run", {"seed=2"}), 2, "seed: 1 -> 2");
  expect_one_error(run("run", {"data.train.image_token=0"}), 2, "image_token: -1 -> 0");
  EXPECT_EQ(folder.read("run/metrics.jsonl") + folder.read("run/config.txtpb"), before);
  const Words isolated{"data.isolate_documents=true", "data.train.end_token=10"};
  train("lines", half + isolated);
  expect_one_error(run("lines", isolated + Words{"data.train.end_token=32"}), 2,
                   "end_token: 10 -> 32");

  std::filesystem::rename(folder / "train.txt", folder / "moved.txt");
  EXPECT_EQ(train("run", {"data.train.path=moved.txt", "data.validation.path=other.txt", "loss.z=0",
                          "model.router.bias_rate=0.01", "precision=BF16"})
                .size(),
            8U);
}

TEST_F(CommandResume, TheSameTokensInOtherDocumentsAreRefusedIfDocumentsAreIsolated) {
  const auto write_pair = [&](const std::string& name, int64_t first) {
    folder.write(name + ".bin", packed_ids(Ids(100, 7), 2));
    folder.write(name + ".idx", megatron_index(8, 2, {first, 100 - first}, {0, 1, 2}));
  };
  write_pair("early", 30);
  write_pair("late", 50);
  for (const std::string isolated : {"true", "false"}) {
    const Words settings{"data.isolate_documents=" + isolated, "model.vocabulary=257"};
    train(isolated, half + settings + Words{"data.train.path=early"});
    const Outcome outcome = run(isolated, settings + Words{"data.train.path=late"});
    EXPECT_EQ(outcome.err.find("documents start elsewhere") != std::string::npos,
              isolated == "true");
    EXPECT_EQ(outcome.status, isolated == "true" ? 2 : 0);
  }
}

TEST_F(CommandResume, EveryOtherChangeIsNamed) {
  train("run", half);
  EXPECT_THAT(run("run", {"optimizer.learning_rate=0.02", "loss.z=0", "train.micro_batch=2"}).out,
              HasSubstr("changed since that checkpoint:\n"
                        "  loss.z: 0.001 -> 0\n"
                        "  optimizer.learning_rate: 0.01 -> 0.02\n"
                        "  optimizer.min_learning_rate: 0.001 -> 0.002\n"
                        "  train.micro_batch: unset -> 2\n"
                        "  train.steps: 4 -> 8\n"));
  train("same", half);
  EXPECT_THAT(run("same", half).out, testing::Not(HasSubstr("changed")));
}

TEST_F(CommandResume, FilesThatAreNotARunsAreNotOverwritten) {
  std::filesystem::create_directory(folder / "mine");
  folder.write("mine/config.txtpb", "# notes");
  expect_one_error(run("mine"), 2, "config.txtpb would be overwritten");
  EXPECT_EQ(folder.read("mine/config.txtpb"), "# notes");
}

TEST_F(CommandResume, ABranchGoesOnWithTheOptimizerOrStartsAfreshWithoutIt) {
  const std::vector<json> trunk = train("trunk", {"checkpoint.every=4"});
  const std::string from = "checkpoint.branch_from=trunk/checkpoints/step-00000004";
  const std::vector<json> with = train("with", {from});
  ASSERT_EQ(with.size(), 4U);
  EXPECT_EQ(with.front()["step"], 5);
  const std::string last = "/checkpoints/step-00000008/model.safetensors";
  EXPECT_TRUE(folder.read("with" + last) == folder.read("trunk" + last));

  const Words weights_only{"checkpoint.branch_from=trunk",     "checkpoint.branch_optimizer=false",
                           "optimizer.learning_rate=0",        "model.router.bias_rate=0",
                           "model.router.selection_bias=true", "data.train.path=held_out.txt"};
  const std::vector<json> without = train("without", weights_only);
  EXPECT_EQ(without.front()["step"], 1);
  EXPECT_EQ(without.back()["validation_loss"], trunk.back()["validation_loss"]);

  expect_one_error(run("wide", {from, "model.width=32"}), 2, "model.width: 24 -> 32");
  expect_one_error(run("short", {"checkpoint.branch_from=trunk"}), 2, "is at step 8");
  expect_one_error(run("lost", {"checkpoint.branch_from=nowhere"}), 2, "nowhere is not a folder");
  std::filesystem::remove_all(folder / "trunk");
  EXPECT_EQ(train("with", {from, "train.steps=9"}).size(), 5U);
}

TEST_F(CommandResume, AKillOrAFailedWriteAtAnyStageOfASaveLosesNoCheckpoint) {
  const Words small{"model.layers=1", "checkpoint.keep=1"};
  train("unbroken", small);
  train("whole", small + half);
  for (const std::string kind : {"kill", "fail"}) {
    int call = 1;
    for (;; ++call) {
      SCOPED_TRACE(concat(kind, " at call ", call));
      copy_run("whole", "run");
      const Outcome broken = run("run", small, 0, file_fault(kind, call));
      if (broken.status == 0) break;
      if (kind == "fail") expect_one_error(broken, 1, "Input/output error");
      EXPECT_THAT(run("run", small).out, testing::ContainsRegex("resuming after step [48]"));
      expect_same_bits("run", "unbroken");
      EXPECT_THAT(checkpoints("run"), testing::Each(testing::StartsWith("step-")));
    }
    EXPECT_GT(call, 16);
  }
}

// Never write the fixture anew: it stands for the checkpoints that users hold.
TEST_F(CommandResume, AVersionOneCheckpointStillOpensAndResumes) {
  std::filesystem::copy(MOIETY_SOURCE_DIR "/tests/fixtures/checkpoint-v1", folder.path(),
                        std::filesystem::copy_options::recursive);
  const std::vector<json> expected = folder.read_json_lines("unbroken.jsonl");
  const Outcome outcome = moiety({"train", "tiny.txtpb", "train.steps=6"});
  ASSERT_THAT(outcome.out, HasSubstr("resuming after step 3")) << outcome.err;
  const std::vector<json> resumed = metrics("run");
  ASSERT_EQ(resumed.size(), 3U);
  for (size_t step = 0; step < 3; ++step) {
    for (const char* key : {"step", "loss", "grad_norm", "learning_rate"}) {
      const double value = expected[3 + step][key];
      EXPECT_NEAR(resumed[step][key], value, 1e-5 * value) << key;
    }
  }
}

}  // namespace
}  // namespace moiety::test
