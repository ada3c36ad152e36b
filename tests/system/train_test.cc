#include <numeric>

#include "tests/support/program.h"

namespace moiety::test {
namespace {

using nlohmann::json;
using testing::HasSubstr;
using testing::Not;

constexpr const char* kWeights = "/checkpoints/step-00000008/model.safetensors";

class CommandTrain : public CommandTest {
 protected:
  void expect_refused(const Words& overrides, const std::string& cause, int ranks = 0) const {
    const Outcome outcome =
        moiety(Words{"train", "run.txtpb", "output=refused"} + overrides, ranks);
    EXPECT_EQ(outcome.status, 2) << cause;
    EXPECT_EQ(outcome.error_messages(), 1) << outcome.err;
    EXPECT_THAT(outcome.err, HasSubstr(cause));
    EXPECT_FALSE(std::filesystem::exists(folder / "refused"));
  }
};

TEST_F(CommandTrain, OneToFiveRanksTakeTheSameSteps) {
  const std::vector<json> expected = train("alone");
  ASSERT_EQ(expected.size(), 8U);
  for (const auto& [ranks, expert, micro_batch] :
       std::vector<std::array<int, 3>>{{1, 1, 2}, {2, 2, 7}, {3, 2, 1}, {4, 4, 1}, {5, 3, 2}}) {
    const std::vector<json> metrics = train(
        concat("on", ranks),
        {concat("parallel.expert=", expert), concat("train.micro_batch=", micro_batch)}, ranks);
    ASSERT_EQ(metrics.size(), 8U);
    for (size_t step = 0; step < 8; ++step) {
      for (const auto& [key, value] : expected[step].items()) {
        if (!key.ends_with("loss") && key != "grad_norm") continue;
        EXPECT_NEAR(metrics[step].at(key), value, 1e-4 * value.get<double>())
            << key << " on " << ranks << " ranks";
      }
    }
  }
}

TEST_F(CommandTrain, TheSameCommandGivesTheSameBits) {
  const Words settings{"parallel.expert=2", "precision=BF16", "parallel.threads=2"};
  const std::vector<json> first = train("first", settings, 3);
  const std::vector<json> second = train("second", settings, 3);
  EXPECT_EQ(first.back()["loss"], second.back()["loss"]);
  EXPECT_TRUE(folder.read(concat("first", kWeights)) == folder.read(concat("second", kWeights)));
}

TEST_F(CommandTrain, CheckpointDoesNotDependOnTheLayout) {
  const Words frozen{"optimizer.learning_rate=0", "model.router.bias_rate=0"};
  train("alone", frozen);
  train("spread", frozen + Words{"parallel.expert=2"}, 3);
  EXPECT_TRUE(folder.read(concat("alone", kWeights)) == folder.read(concat("spread", kWeights)));
}

TEST_F(CommandTrain, EvaluatingChangesNothing) {
  const std::vector<json> often = train("often", {"train.steps=10", "train.eval_every=1"});
  const std::vector<json> once = train("once", {"train.steps=10", "train.eval_every=0"});
  EXPECT_TRUE(often[0].contains("validation_loss") && !once[0].contains("validation_loss"));
  EXPECT_EQ(often.back().at("validation_loss"), once.back().at("validation_loss"));
  for (const char* file : {"model", "means", "variances"}) {
    const std::string path = concat("/checkpoints/step-00000010/", file, ".safetensors");
    EXPECT_TRUE(folder.read("often" + path) == folder.read("once" + path)) << file;
  }
}

TEST_F(CommandTrain, MetricsHaveEveryKeyAndTheLogIsPlain) {
  const Outcome outcome = moiety({"train", "run.txtpb", "output=run", "checkpoint.every=3"}, 2);
  EXPECT_THAT(outcome.out, HasSubstr("step 8/8"));
  EXPECT_THAT(outcome.out, Not(testing::ContainsRegex("[\r\033]")));
  const json last = folder.read_json_lines("run/metrics.jsonl").back();
  for (const char* key :
       {"step", "loss", "lm_loss", "balance_loss", "importance_loss", "diversity_loss",
        "router_diversity_loss", "z_loss", "grad_norm", "learning_rate", "rank_load", "step_s",
        "tokens_per_s", "comm_s", "exposed_comm_s", "validation_loss"}) {
    EXPECT_GT(last.at(key), 0) << key;
  }
  EXPECT_EQ(last.at("dropped"), 0);
  EXPECT_LE(last["exposed_comm_s"], last["comm_s"]);
  const std::vector<int> rows = last.at("expert_tokens").at(1);
  EXPECT_EQ(std::reduce(rows.begin(), rows.end()), 7 * 20 * 2);
  EXPECT_TRUE(std::filesystem::exists(folder / "run/checkpoints/step-00000006"));
}

TEST_F(CommandTrain, ATerminalGetsOneLiveLine) {
  std::string command;
  for (const std::string& word : moiety_on(2)) command += concat("'", word, "' ");
  const Outcome outcome =
      Process({"script", "-qec", command + "train run.txtpb output=run", "/dev/null"}, folder)
          .wait();
  EXPECT_THAT(outcome.out, testing::ContainsRegex(
                               "\r\033\\[Kstep 1/8  loss [0-9.]+  [0-9,]+ tokens/s .* left\r"));
}

TEST_F(CommandTrain, BadInputEndsAllRanksWithOneMessageBeforeAnythingIsWritten) {
  folder.write("ids.npy", npy_file("<u2", "40,", bytes_of(std::vector<uint16_t>(40, 300))));
  expect_refused({"optimizer.learnin_rate=1"}, "learnin_rate", 3);
  expect_refused({"data.train.path=ids.npy"}, "ids.npy: the token at offset 0 has id 300", 2);
  expect_refused({"model.attention.heads=5"}, "model.attention.heads (5)");
  expect_refused({"data.validation.path=missing.txt"}, "missing.txt");
  expect_refused({"data.sequence_length=500"}, "held_out.txt has 121 tokens");
  expect_refused({"model.vocabulary=100"}, "model.vocabulary is 100");
  expect_refused({"model.width=8192", "model.experts.width=1048576", "model.layers=1000"},
                 "the job does not fit");
}

TEST_F(CommandTrain, ABadTokenFoundLateEndsAllRanksWithOneMessage) {
  // Past the part that is checked at start-up.
  std::vector<uint16_t> ids(1'100'000, 1);
  std::fill(ids.begin() + (1 << 20), ids.end(), 999);
  folder.write("ids.npy", npy_file("<u2", "1100000,", bytes_of(ids)));
  const Outcome outcome =
      moiety({"train", "run.txtpb", "output=run", "data.train.path=ids.npy", "train.steps=200"}, 2);
  EXPECT_EQ(outcome.status, 2);
  EXPECT_EQ(outcome.error_messages(), 1);
  EXPECT_THAT(outcome.err,
              testing::ContainsRegex("ids.npy: the token at offset 10[0-9]+ has id 999"));
}

TEST_F(CommandTrain, AnExistingRunIsNeverOverwritten) {
  train("run");
  const std::string before = folder.read("run/metrics.jsonl") + folder.read("run/config.txtpb");
  const Outcome outcome = moiety({"train", "run.txtpb", "output=run", "model.width=32"});
  EXPECT_EQ(outcome.status, 2);
  EXPECT_EQ(folder.read("run/metrics.jsonl") + folder.read("run/config.txtpb"), before);
}

TEST_F(CommandTrain, GpusThatDoNotWorkAreAnErrorNotACpuRun) {
  const Words command{"train", "run.txtpb", "output=run"};
  const Outcome given =
      moiety(command + Words{"device=AUTO"}, 0, {"CUDA_VISIBLE_DEVICES=GPU-none"});
  EXPECT_EQ(given.status, 1);
  EXPECT_THAT(given.err, HasSubstr("the job was given GPUs"));
  EXPECT_EQ(moiety(command + Words{"device=CUDA"}, 0, {"CUDA_VISIBLE_DEVICES="}).status, 2);
  EXPECT_THAT(moiety(command + Words{"device=AUTO"}, 0, {"CUDA_VISIBLE_DEVICES="}).out,
              HasSubstr("CPU"));
}

}  // namespace
}  // namespace moiety::test
