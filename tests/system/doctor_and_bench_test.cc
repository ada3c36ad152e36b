// moiety doctor and moiety bench.
#include "tests/support/program.h"

namespace moiety::test {
namespace {

using nlohmann::json;
using testing::AllOf;
using testing::HasSubstr;

class CommandDiagnose : public CommandTest {
 protected:
  json bench(const std::string& kind, const Words& more, int ranks = 0) {
    const Outcome outcome =
        moiety(Words{"bench", kind, "--config=run.txtpb", "--out=results"} + more, ranks);
    EXPECT_EQ(outcome.status, 0) << outcome.err;
    table = outcome.out;
    return json::parse(folder.read("results/" + kind + ".json"));
  }

  static std::vector<int> column(const json& rows, const char* key) {
    std::vector<int> values;
    for (const json& row : rows) values.push_back(row.at(key));
    return values;
  }

  std::string table;
};

TEST_F(CommandDiagnose, DoctorDescribesEveryRank) {
  const Outcome alone = moiety({"doctor", "device=CPU", "parallel.threads=1", "--strict"});
  EXPECT_EQ(alone.status, 0) << alone.err;
  EXPECT_THAT(alone.out, AllOf(HasSubstr("CPU ("), HasSubstr("oneDNN "), HasSubstr("right"),
                               HasSubstr("Nothing is wrong")));

  const json findings =
      json::parse(moiety({"doctor", "device=CPU", "parallel.threads=1", "--json"}, 2).out);
  EXPECT_EQ(findings["wrong"], json::array());
  EXPECT_EQ(column(findings["ranks"], "rank"), (std::vector{0, 1}));
  EXPECT_THAT(findings["ranks"][1]["cores"].get<std::string>(), testing::MatchesRegex("[-,0-9]+"));
  EXPECT_GT(findings.at("all_to_all_bytes_per_s"), 0);
  EXPECT_EQ(findings["ranks"][1]["paths"].back().at("part"), "attention");
}

TEST_F(CommandDiagnose, DoctorAndTrainNameTheSamePaths) {
  const auto line = HasSubstr("\nexperts: GEMMs for each; attention: GEMMs and a softmax\n");
  EXPECT_THAT(moiety({"doctor", "--config=run.txtpb"}).out, line);
  EXPECT_THAT(moiety({"train", "run.txtpb", "output=named", "train.steps=1"}).out, line);
}

TEST_F(CommandDiagnose, PlanSaysThatAGpusRatesAreUnchecked) {
  const Words plan{"plan", "run.txtpb", "--hardware=a100"};
  EXPECT_THAT(moiety(plan).out, HasSubstr("assumptions"));
  EXPECT_THAT(json::parse(moiety(plan + Words{"--json"}).out).value("caveat", ""),
              HasSubstr("assumptions"));
}

TEST_F(CommandDiagnose, LayerCountsSixFlopsForwardAndTwelveBackward) {
  const json rows =
      bench("layer", {"--shape=50,16,8,5,2", "--shape=9,7,3,2,1", "--repeats=2"}, 2)["rows"];
  ASSERT_EQ(column(rows, "tokens"), (std::vector{50, 9}));
  const auto work = [&](const std::string& pass) {
    return rows[0][pass + "_flops"].get<double>() * rows[0][pass + "_s"].get<double>();
  };
  EXPECT_NEAR(work("forward"), 6 * 50 * 2 * 16 * 8, 1e-3);
  EXPECT_NEAR(work("backward"), 12 * 50 * 2 * 16 * 8, 1e-3);
  EXPECT_THAT(table, HasSubstr("TFLOP/s"));
}

TEST_F(CommandDiagnose, StepCountsActiveWeightsAndTimesKernels) {
  const json step = bench("step", {"--repeats=1"});
  constexpr int kLayer = 24 * 48 + 24 * 24 + 6 * 24 + 2 * 3 * 24 * 16;
  EXPECT_NEAR(step["flops_per_rank"].get<double>() / step["tokens_per_s"].get<double>(),
              6 * (2 * kLayer + 257 * 24) + 6 * 2 * 24 * 20, 1e-3);
  EXPECT_GT(step.at("activation_bytes"), 0);
  EXPECT_THAT(table, HasSubstr(step.at("kernels").at(0)["name"].get<std::string>()));
  for (const json& kernel : step["kernels"])
    EXPECT_EQ(kernel["predicted"]["launches"], kernel["launches"]) << kernel["name"];
  EXPECT_FALSE(json::parse(folder.read("results/timeline.json")).empty());
}

TEST_F(CommandDiagnose, AllToAllSweepsUpToTheLargestMessage) {
  const json rows = bench("all-to-all", {"--largest=10000"}, 3)["rows"];
  ASSERT_EQ(column(rows, "bytes"), (std::vector{1024, 4096, 10000}));
  EXPECT_NEAR(rows[2]["bytes_per_s"].get<double>() * rows[2]["seconds"].get<double>(), 20000, 1e-3);
  EXPECT_THAT(folder.read("results/all-to-all.html"), HasSubstr(R"("name":"3 ranks")"));
}

TEST_F(CommandDiagnose, ScalingTakesTheSameStepsOnEachNumberOfRanks) {
  const json sweeps = bench("scaling", {"--repeats=1"}, 3);
  ASSERT_EQ(column(sweeps["strong"], "ranks"), (std::vector{1, 2, 3}));
  EXPECT_EQ(column(sweeps["strong"], "global_batch"), (std::vector{7, 7, 7}));
  EXPECT_EQ(column(sweeps["weak"], "global_batch"), (std::vector{3, 6, 9}));
  const json& one = sweeps["strong"][0];
  for (const json& row : sweeps["strong"]) {
    EXPECT_NEAR(row["loss"], one["loss"], 1e-4);
    const double speedup = one["step_s"].get<double>() / row["step_s"].get<double>();
    EXPECT_NEAR(row["efficiency"], speedup / row["ranks"].get<double>(), 1e-9);
  }
  EXPECT_THAT(folder.read("results/scaling.html"), HasSubstr(R"("name":"weak")"));
}

TEST_F(CommandDiagnose, BadUsageIsRefusedByName) {
  const std::vector<std::pair<Words, const char*>> cases{
      {{"layers"}, "unknown benchmark layers"},
      {{"layer", "--shape=1,2,3"}, "five positive numbers"},
      {{"layer", "--shape=8,8,8,2,3"}, "top_k"},
      {{"layer", "--shape=2000000000,4096,4096,8,2"}, "too large"},
      {{"step", "--shape=8,8,8,2,1"}, "has no --shape"},
      {{"step", "--out=train.txt"}, "train.txt"},
      {{"all-to-all"}, "2 or more ranks"}};
  for (const auto& [words, cause] : cases) {
    const Outcome outcome = moiety(Words{"bench"} + words + Words{"device=CPU"});
    EXPECT_EQ(outcome.status, 2) << cause;
    EXPECT_THAT(outcome.err, HasSubstr(cause));
  }
  const Outcome huge = moiety(
      {"bench", "scaling", "device=CPU", "model.width=262144", "model.attention.heads=64"}, 2);
  EXPECT_THAT(huge.err, HasSubstr("the job does not fit"));
  EXPECT_EQ(huge.status, 2);
  EXPECT_EQ(huge.error_messages(), 1) << huge.err;
}

}  // namespace
}  // namespace moiety::test
