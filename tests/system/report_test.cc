#include "tests/support/program.h"

namespace moiety::test {
namespace {

using testing::HasSubstr;
using CommandReport = CommandTest;

TEST_F(CommandReport, WritesOnePageForSeveralRunsAndRefusesWhatIsNoRun) {
  train("first", {"train.steps=2"});
  std::filesystem::copy(folder / "first", folder / "rate=2");
  const Outcome outcome = moiety({"report", "first", "rate=2"});
  EXPECT_EQ(outcome.out + outcome.err, "wrote first/report.html\n");
  EXPECT_THAT(folder.read("first/report.html"), HasSubstr("/rate=2\""));
  EXPECT_THAT(folder.read("first/report.html"), HasSubstr(R"("train.steps":"2")"));

  for (const auto& [words, cause] :
       {std::pair<Words, const char*>{{"first", "absent"}, "absent is not a run's folder"},
        {{"first", "--output", "first/metrics.jsonl"}, "ends in .html"}}) {
    const Outcome refused = moiety(Words{"report"} + words);
    EXPECT_EQ(refused.status, 2);
    EXPECT_THAT(refused.err, HasSubstr(cause));
  }
}

TEST_F(CommandReport, FindsTheRunsInAFolderAndTheRunOfACheckpoint) {
  train("runs/b", {"train.steps=1"});
  std::filesystem::create_directories(folder / "runs/a/empty");
  std::filesystem::copy(folder / "runs/b", folder / "runs/a/seed-1");
  EXPECT_EQ(moiety({"report", "runs"}).out, "wrote runs/report.html\n");
  EXPECT_THAT(folder.read("runs/report.html"), testing::ContainsRegex("/a/seed-1\".*/runs/b\""));
  EXPECT_EQ(moiety({"report", "runs/a/empty"}).status, 2);

  EXPECT_EQ(moiety({"report", "runs/b/checkpoints/step-00000001/"}).status, 0);
  EXPECT_THAT(folder.read("runs/b/report.html"), HasSubstr("/runs/b\""));
}

}  // namespace
}  // namespace moiety::test
