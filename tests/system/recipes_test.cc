#include <csignal>
#include <set>

#include "tests/support/jobs.h"

namespace moiety::test {
namespace {

class CommandRecipes : public JobTest {
 protected:
  void add_three_stages() const {
    std::string text = folder.read("run.txtpb");
    text.replace(text.find("steps: 8"), 8, R"(
      stages { name: "warm the head" steps: 4 only: "head" learning_rate: 0.02 }
      stages { steps: 4 only: ["head", "top"] warmup_steps: 2 }
      stages { steps: 4 frozen: "head" learning_rate: 0.005 })");
    text.replace(text.find("learning_rate: 0.01 "), 0, R"(
      groups { name: "head" match: ["head", "final_norm"] }
      groups { name: "top" match: "layers.1" rate_factor: 2 clip_norm: 0.5 })");
    folder.write("run.txtpb", text + "diagnostics { every: 3 }");
  }
};

TEST_F(CommandRecipes, ThreeStagesKilledInEachGiveTheBitsOfAnUnbrokenRun) {
  add_three_stages();
  const Words settings{"precision=BF16", "checkpoint.every=1", "checkpoint.background=false"};
  ASSERT_EQ(train("unbroken", settings).size(), 12);
  std::set<int> killed_in;
  Outcome outcome{};
  for (int job = 0; job < 13; ++job) {
    outcome = run("killed", settings, 0, file_fault("kill", 32));
    if (outcome.status != 128 + SIGKILL) break;
    killed_in.insert(metrics("killed").back().at("stage").get<int>());
  }
  EXPECT_EQ(outcome.status, 0) << outcome.err;
  EXPECT_THAT(killed_in, testing::ElementsAre(1, 2, 3));
  expect_same_bits("killed", "unbroken");
  EXPECT_EQ(folder.read("killed/diagnostics.jsonl"), folder.read("unbroken/diagnostics.jsonl"));
}

TEST_F(CommandRecipes, StagesResumeOnOtherLayouts) {
  add_three_stages();
  const auto expected = train("alone");
  train("spread", {"train.steps=4"}, 2);
  train("spread", {"train.steps=6"}, 3);
  const auto lines = train("spread", {"checkpoint.every=1"}, 2);
  ASSERT_EQ(lines.size(), expected.size());
  for (size_t step = 0; step < lines.size(); ++step) {
    EXPECT_NEAR(lines[step]["loss"].get<double>(), expected[step]["loss"].get<double>(), 1e-4);
    EXPECT_EQ(lines[step]["learning_rate"], expected[step]["learning_rate"]);
  }
  // The frozen head is whole in the checkpoint.
  const auto evaluated = nlohmann::json::parse(moiety({"eval", "spread"}).out);
  EXPECT_NEAR(evaluated["validation_loss"].get<double>(),
              expected.back()["validation_loss"].get<double>(), 1e-4);
}

TEST_F(CommandRecipes, AdaptingTaskWeightsResumeWithTheSameBits) {
  std::string rows;
  for (int i = 0; i < 40; ++i) {
    rows += concat(R"({"prompt": ")", i, R"(", "text": ")", i % 3, R"(", "label": )", i % 3, "}\n");
  }
  folder.write("rows.jsonl", rows);
  const Words settings{"data.train.path=rows.jsonl", "model.heads.classes=3",
                       "loss.tasks.adapt=INVERSE_LOSS", "loss.label_smoothing=0.1",
                       "optimizer.schedule_steps=8"};
  const nlohmann::json last = train("unbroken", settings).back();
  EXPECT_GT(last.at("task_weight/classifier"), 1.5);
  train("resumed", settings + Words{"train.steps=3"});
  train("resumed", settings);
  expect_same_bits("resumed", "unbroken");
}

TEST_F(CommandRecipes, DiagnosticsChangeNoBitAndMayBeginAtAResume) {
  train("plain", {"optimizer.schedule_steps=8"});
  EXPECT_FALSE(std::filesystem::exists(folder / "plain/diagnostics.jsonl"));
  train("watched", {"optimizer.schedule_steps=8", "train.steps=2"});
  folder.write("watched/diagnostics.jsonl", "{\"step\":3}\n{\"st");  // of a job that never saved
  train("watched", {"diagnostics.every=3"});
  expect_same_bits("watched", "plain");
  std::vector<int> steps;
  for (const auto& line : folder.read_json_lines("watched/diagnostics.jsonl")) {
    steps.push_back(line.at("step"));
    EXPECT_EQ(line.at("routers").size(), 2);
  }
  EXPECT_THAT(steps, testing::ElementsAre(3, 6, 8));
}

TEST_F(CommandRecipes, AnEarlyStopFinishesTheRunUntilItGetsMorePatience) {
  const Words settings{"train.eval_every=2", "train.early_stopping.patience=1",
                       "train.early_stopping.min_change=100"};
  EXPECT_THAT(run("early", settings, 2).out,
              testing::HasSubstr("finished early at step 4: validation_loss has not improved"));
  EXPECT_EQ(folder.read("early/status"), "finished\n");
  EXPECT_EQ(train("early", settings).size(), 4);
  EXPECT_EQ(train("early", settings + Words{"train.early_stopping.patience=2"}).size(), 6);
}

TEST_F(CommandRecipes, PatternsThatMatchNothingAreRefusedBeforeTraining) {
  expect_one_error(run("wrong", {"optimizer.groups.match=encoder"}, 2), 2, "matches no parameter");
  EXPECT_FALSE(std::filesystem::exists(folder / "wrong"));
  expect_one_error(run("wrong", {"train.early_stopping.patience=1",
                                 "train.early_stopping.watch=validation_acuracy"}),
                   2, "matches no figure. This run has validation_loss");
}

}  // namespace
}  // namespace moiety::test
