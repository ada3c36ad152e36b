// Commands that use a finished run.
#include <cmath>

#include "tests/support/program.h"

namespace moiety::test {
namespace {

using nlohmann::json;
using testing::HasSubstr;
using CommandUse = CommandTest;

TEST_F(CommandUse, EvalRepeatsTheLastValidationOnAnyNumberOfRanks) {
  const double expected = train("run", {}, 2).back().at("validation_loss");
  for (const int ranks : {0, 3}) {
    const json result = json::parse(moiety({"eval", "run"}, ranks).out);
    EXPECT_NEAR(result["validation_loss"], expected, 1e-5);
    EXPECT_NEAR(result["perplexity"], std::exp(expected), 1e-2);
  }
  EXPECT_EQ(json::parse(moiety({"eval", "run", "data.validation.path=train.txt"}).out)["tokens"],
            4000);
  EXPECT_THAT(moiety({"eval", "run", "model.width=32"}).err, HasSubstr("embedding"));
  EXPECT_THAT(moiety({"eval", "run", "model.layers=1"}).err, HasSubstr("layers.1"));
  EXPECT_EQ(moiety({"eval", "nowhere"}).status, 2);
}

TEST_F(CommandUse, EachValidationSourceIsScoredAsIfAlone) {
  std::string rows;
  for (int i = 0; i < 9; ++i) rows += concat(json{{"prompt", concat(i, "?")}, {"text", "y"}}, "\n");
  folder.write("sure.jsonl", rows);
  folder.write("unsure.jsonl", rows + R"({"prompt": "1?", "text": "no"})");
  const json last = train("run",
                          {"data.train.path=sure.jsonl", "data.validation[1].path=unsure.jsonl",
                           "data.validation[1].name=quiz", "train.steps=30"},
                          3)
                        .back();
  EXPECT_EQ(last.at("validation_accuracy"), 0.9);
  EXPECT_EQ(last.at("validation_accuracy/quiz"), 0.9);
  const json alone = json::parse(
      moiety({"eval", "run", "data.validation=[]", "data.validation.path=held_out.txt"}).out);
  const double text = last.at("validation_loss/held_out.txt");
  const double quiz = last.at("validation_loss/quiz");
  EXPECT_NEAR(alone.at("validation_loss"), text, 1e-5 * text);
  EXPECT_NEAR(last.at("validation_loss"), (120 * text + 21 * quiz) / 141, 1e-9);
  EXPECT_FALSE(alone.contains("validation_accuracy"));
}

TEST_F(CommandUse, GenerateContinuesWhatWasLearned) {
  std::string text;
  while (text.size() < 3000) text += "café au lait. ";
  folder.write("train.txt", text);
  train("run", {"train.steps=80"});
  const Words greedy{"generate", "run",        "--temperature", "0",   "--max-tokens=9",
                     "--prompt", "au lait. c", "--prompt",      "café"};
  for (const int ranks : {0, 2}) {
    EXPECT_EQ(moiety(greedy, ranks).out, "au lait. café au l\n---\ncafé au lait.\n");
  }
  EXPECT_EQ(
      moiety({"generate", "run", "--prompt-ids", "97,117,32,108,97", "--top-p=0", "--max-tokens=2"})
          .out,
      "97,117,32,108,97,105,116\n");

  const auto wild = [&](const char* seed) {
    return json::parse(
        moiety({"generate", "run", "--prompt=", "--temperature=50", "--json", seed}).out);
  };
  EXPECT_EQ(wild("--seed=1"), wild("--seed=1"));
  EXPECT_NE(wild("--seed=1"), wild("--seed=2"));
}

TEST_F(CommandUse, EveryCommandHasHelpAndBadUsageExitsWithTwo) {
  for (const char* command : {"train", "eval", "generate"}) {
    const Outcome help = moiety({command, "--help"});
    EXPECT_EQ(help.status, 0);
    EXPECT_THAT(help.out, HasSubstr(concat("Usage: moiety ", command)));
    EXPECT_EQ(moiety({command}).status, 2);
  }
  EXPECT_EQ(moiety({}).status, 2);
  EXPECT_THAT(moiety({"trian"}).err, HasSubstr("unknown command trian"));
  EXPECT_THAT(moiety({"generate", "run", "--promt", "x"}).err, HasSubstr("--promt"));
  EXPECT_THAT(moiety({"generate", "run", "--prompt=x", "--top-p=2"}).err, HasSubstr("--top-p"));
}

}  // namespace
}  // namespace moiety::test
