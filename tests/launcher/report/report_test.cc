#include "absl/strings/escaping.h"
#include "launcher/report/page.h"
#include "launcher/report/run_digest.h"
#include "tests/support/files.h"

namespace moiety::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::Not;

PageData digest_of_log(const std::string& metrics, StepRange steps = {}) {
  const TempFolder folder;
  folder.write("metrics.jsonl", metrics);
  folder.write("config.txtpb", "seed: 7");
  return digest_run(folder.path(), steps);
}

std::string line_with_loss(int step, double loss) {
  return concat(R"({"step":)", step, R"(,"loss":)", loss, R"(,"expert_tokens":[[4,0],[1,3]]})");
}

TEST(Report, ALongRunKeepsItsSpikesAndItsSparseFiguresInABoundedSize) {
  std::string log;
  for (int step = 1; step <= 5001; ++step) {
    log += step % 1000 == 0 ? concat(R"({"step":)", step, R"(,"validation_loss":)", step, "}\n")
                            : line_with_loss(step, step == 3333 ? 50 : 2) + "\n";
  }
  const PageData metrics = digest_of_log(log)["metrics"];
  const PageData& loss = metrics["series"]["loss"];
  EXPECT_EQ(loss["means"].size(), 4996 / 4);
  EXPECT_EQ(std::ranges::max(loss["highs"].get<std::vector<double>>()), 50);
  EXPECT_EQ(std::ranges::max(loss["means"].get<std::vector<double>>()), (50 + 3 * 2) / 4);
  EXPECT_EQ(metrics["series"]["validation_loss"]["steps"],
            PageData({1000, 2000, 3000, 4000, 5000}));
  EXPECT_EQ(metrics["load"]["ends"].size(), (4996 + 31) / 32);
  EXPECT_EQ(metrics["load"]["ends"].back(), 5001);

  const PageData part = digest_of_log(log, {3332, 3334})["metrics"];
  EXPECT_EQ(part["series"]["loss"]["means"], PageData({2, 50, 2}));
}

TEST(Report, LoadIsShownAgainstEachLayersMean) {
  const PageData metrics = digest_of_log(line_with_loss(1, 2))["metrics"];
  std::string cells;
  ASSERT_TRUE(absl::Base64Unescape(metrics["load"]["cells"].get<std::string>(), &cells));
  EXPECT_THAT(std::vector<uint8_t>(cells.begin(), cells.end()), ElementsAre(160, 0, 96, 147));
  EXPECT_EQ(metrics["derived"]["load_spread"]["last"], 1.5);
  EXPECT_EQ(metrics["derived"]["idle_experts"]["last"], 1);
}

TEST(Report, ALogGivesTheSameHoweverItIsSavedAndWhereverItIsCut) {
  const std::string first = line_with_loss(1, 2), second = line_with_loss(2, 1);
  const PageData both = digest_of_log(first + "\n" + second + "\n");
  const PageData saved = digest_of_log("\xEF\xBB\xBF" + first + "\r\n\r\n" + second);
  EXPECT_EQ(saved["metrics"], both["metrics"]);
  EXPECT_TRUE(saved["notes"].empty());
  const PageData one = digest_of_log(first)["metrics"];
  for (size_t size = 0; size < second.size(); ++size) {
    const PageData cut = digest_of_log(first + "\n" + second.substr(0, size));
    EXPECT_EQ(cut["metrics"], one) << size;
    EXPECT_TRUE(cut["notes"].empty()) << size;
  }
}

TEST(Report, CountsMayEndInPointZeroButLinesNotInCrAlone) {
  const auto load = [](const char* table) {
    return digest_of_log(concat(R"({"step":1.0,"expert_tokens":)", table, "}"))["metrics"]["load"];
  };
  EXPECT_EQ(load("[[40.0, 0.0], [1.0, 3]]"), load("[[40,0],[1,3]]"));
  EXPECT_TRUE(load("[[4.05]]").is_null());
  EXPECT_THAT([] { digest_of_log(line_with_loss(1, 2) + "\r" + line_with_loss(2, 1) + "\r"); },
              is_refused_with("end in CR"));
}

TEST(Report, DamagedLinesAreCountedAndLeftOut) {
  const PageData run = digest_of_log(
      concat(line_with_loss(1, 2), "\nrubbish\n", R"({"step":2,"loss":})", "\n",
             line_with_loss(1, 9), "\n", R"({"step":3,"loss":null,"expert_tokens":[[1,2],[3]]})",
             "\n", line_with_loss(4, 1), "\n"));
  EXPECT_EQ(run["metrics"]["series"]["loss"]["steps"], PageData({1, 4}));
  EXPECT_EQ(run["metrics"]["load"]["ends"], PageData({1, 4}));
  EXPECT_THAT(run["notes"].at(0).get<std::string>(), HasSubstr("left out 3 lines"));
}

TEST(Report, DiagnosticsAreSampledWithTheirFirstAndLastSteps) {
  const TempFolder folder;
  folder.write("metrics.jsonl", line_with_loss(1, 2));
  std::string log;
  for (int step = 1; step <= 300; ++step) {
    log += concat(R"({"step":)", step, R"(,"gates":{"g":[0.5,)", step, "]},",
                  R"("attention_maps":{"a":{"weights":[[0.2,0.8]]}}})", "\n");
  }
  folder.write("diagnostics.jsonl", log + R"({"step":301,"gates":{"g":[0.)");
  const PageData run = digest_run(folder.path(), {});
  const PageData& gate = run["diagnostics"]["groups"]["gates"]["g[1]"];
  EXPECT_LE(gate["steps"].size(), 256);
  EXPECT_EQ(gate["steps"], gate["means"]);
  EXPECT_EQ(gate["last"], 300);
  const PageData& snapshots = run["diagnostics"]["snapshots"];
  EXPECT_EQ(snapshots.front()["step"], 1);
  EXPECT_EQ(snapshots.back()["step"], 300);
  EXPECT_EQ(snapshots.back()["attention"]["a"]["cells"], absl::Base64Escape("\x40\xff"));
}

TEST(Report, NoNameCanLeaveTheData) {
  const std::string page = report_page({{{"folder", "</script><!--\xff"}}});
  EXPECT_THAT(page, HasSubstr(R"(\u003c/script>\u003c!--)"));
  EXPECT_THAT(page, Not(HasSubstr("<!--")));
}

}  // namespace
}  // namespace moiety::test
