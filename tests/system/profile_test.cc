#include <map>
#include <set>

#include "tests/support/program.h"

namespace moiety::test {
namespace {

using CommandProfile = CommandTest;

TEST_F(CommandProfile, WritesBothLanesOfEachRankAndLeavesTheStepAlone) {
  const auto plain = train("plain", {"train.steps=3"}, 2);
  // The run is too short for the default number of steps to pass first.
  const auto profiled = train("profiled", {"train.steps=3", "profile.steps=2"}, 2);
  EXPECT_FALSE(plain.back().contains("launches"));
  EXPECT_FALSE(std::filesystem::exists(folder / "plain/profile"));
  EXPECT_EQ(profiled.back()["loss"], plain.back()["loss"]);
  EXPECT_GT(profiled.front()["launches"], 0);
  EXPECT_EQ(profiled.back()["host_waits"], profiled.front()["host_waits"]);
  EXPECT_EQ(profiled.back()["system_allocations"], 0);

  for (const int rank : {0, 1}) {
    const std::string stem = concat("profiled/profile/rank-", rank);
    const auto trace = nlohmann::json::parse(folder.read(stem + ".json"));
    std::map<int, std::string> lanes;
    std::set<std::string> seen;
    for (const auto& event : trace["traceEvents"]) {
      EXPECT_EQ(event["pid"], rank);
      if (event["name"] == "thread_name") lanes[event["tid"]] = event["args"]["name"];
      if (event["ph"] == "X")
        seen.insert(lanes[event["tid"]] + ": " + event["name"].get<std::string>());
    }
    EXPECT_THAT(seen, testing::IsSupersetOf({"compute: RmsNorm", "compute: experts backward",
                                             "communication: the dispatch of tokens"}));
    EXPECT_THAT(folder.read(stem + ".txt"),
                testing::AllOf(testing::HasSubstr("steps 2 to 3"), testing::HasSubstr("AdamW")));
  }
}

}  // namespace
}  // namespace moiety::test
