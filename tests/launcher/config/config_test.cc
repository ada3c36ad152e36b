#include "launcher/config/parse.h"
#include "launcher/job/resolve.h"
#include "tests/support/files.h"
#include "tests/support/rig.h"

namespace moiety::test {
namespace {

using testing::ElementsAre;

config::Run read(const std::string& name, const std::string& text,
                 const std::vector<std::string>& overrides = {}) {
  const TempFolder folder;
  return read_config(folder.write(name, text), overrides);
}

TEST(Config, TextAndJsonAgreeHoweverTheyAreSaved) {
  const std::string expected = to_text(read("a.txtpb", "output: \"é\" train { global_batch: 3 }"));
  EXPECT_EQ(
      to_text(read("b.txtpb",
                   "\xEF\xBB\xBF# é\r\noutput: 'é'\r\n\r\ntrain {\r\nglobal_batch: 3\r\n}\r\n")),
      expected);
  EXPECT_EQ(to_text(read("c.json",
                         "\xEF\xBB\xBF{\"output\": \"é\",\r\n\"train\": {\"global_batch\": 3}}")),
            expected);
}

TEST(Config, AMisspeltFieldIsNamed) {
  EXPECT_THAT([] { read("a.txtpb", "seed: 1\ntrain { stpes: 3 }"); }, is_refused_with("line 2"));
  EXPECT_THAT([] { read("a.txtpb", "train { stpes: 3 }"); }, is_refused_with("stpes"));
  EXPECT_THAT([] { read("a.json", R"({"train": {"stpes": 3}})"); }, is_refused_with("stpes"));
  EXPECT_THAT([] { read("a.txtpb", "", {"train.stpes=3"}); },
              is_refused_with("no field \"stpes\""));
}

TEST(Config, ASyntaxErrorSaysWhereAndWhatWasExpected) {
  EXPECT_THAT([] { read("a.json", "{\n\"seed\": 1,\n// no\n}"); }, is_refused_with("line 3"));
  EXPECT_THAT([] { read("a.txtpb", "output: “a”"); }, is_refused_with("quotes"));
  EXPECT_THAT([] { read("a.yaml", "output: runs/a"); }, is_refused_with("protobuf's text format"));
}

TEST(Config, ALeadingTildeIsTheHomeFolder) {
  const char* home = std::getenv("HOME");
  if (home == nullptr) GTEST_SKIP() << "there is no home folder";
  const config::Run run =
      read("a.txtpb", "output: '~/runs'", {"data.train.path=~/a", "data.validation.path=~a"});
  EXPECT_EQ(run.output(), concat(home, "/runs"));
  EXPECT_EQ(run.data().train(0).path(), concat(home, "/a"));
  EXPECT_EQ(run.data().validation(0).path(), "~a");
}

TEST(Config, OverridesAddressRepeatedFields) {
  const config::Run run =
      read("a.txtpb", R"(data { train { path: "a" weight: 2 } train { path: "b" } })",
           {"data.train.path=x=y \"z\"", "data.train[1].weight=5", "data.train.2.path=c",
            "data.validation.path=v", "model.dense.layers=[3,4]", "model.dense.layers=1",
            "model.dense.layers[2]=7", "device=cpu"});
  EXPECT_EQ(run.data().train(0).path(), "x=y \"z\"");
  EXPECT_EQ(run.data().train(0).weight(), 2);
  EXPECT_EQ(run.data().train(1).weight(), 5);
  EXPECT_EQ(run.data().train(2).path(), "c");
  EXPECT_EQ(run.data().validation(0).path(), "v");
  EXPECT_THAT(run.model().dense().layers(), ElementsAre(1, 4, 7));
  EXPECT_EQ(run.device(), config::Run::CPU);
}

TEST(Config, BadValuesAreRefusedByField) {
  for (const auto& [setting, message] : std::vector<std::pair<std::string, std::string>>{
           {"train.steps", "expected key=value"},
           {"train.steps=1.5", "train.steps needs a whole number"},
           {"train.steps=0", "train.steps must be at least 1"},
           {"train=3", "one of its fields"},
           {"seed.low=3", "seed has no fields"},
           {"precision=fp8", "AUTO, FP32, BF16"},
           {"data.train[3].path=x", "has 0 entries"},
           {"data.train.weight=1", "data.train has no path"},
           {"optimizer.learning_rate=nan", "finite"},
           {"optimizer.beta2=1", "optimizer.beta2 must be below 1"},
           {"model.attention.kv_heads=3", "must divide"},
           {"model.attention.head_size=5", "even"},
           {"model.router.top_k=8", "model.router.top_k (8) is more than"},
           {"model.dense.layers=2", "model.dense.layers names layer 2"}}) {
    const std::vector<std::string> overrides{setting};
    EXPECT_THAT([&] { small_run(overrides); }, is_refused_with(message));
  }
}

TEST(Config, ResolvingTwiceChangesNothing) {
  const std::string resolved = to_text(small_run());
  config::Run again = read("config.txtpb", resolved);
  resolve(again);
  EXPECT_EQ(to_text(again), resolved);
  EXPECT_THAT(resolved, testing::HasSubstr("bias_rate: 0.001"));
}

}  // namespace
}  // namespace moiety::test
