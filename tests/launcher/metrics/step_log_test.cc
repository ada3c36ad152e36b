#include "launcher/metrics/step_log.h"

#include "tests/support/files.h"

namespace moiety::test {
namespace {

TEST(StepLog, KeepsWholeLinesUpToTheCheckpoint) {
  const TempFolder folder;
  const auto kept = [&](const std::string& log, int64_t step) {
    const StepLog reopened(folder.write("log", log), step);
    return folder.read("log");
  };
  const std::string two = "{\"step\":1}\r\n\n{\"step\":2}";
  EXPECT_EQ(kept(two + "\n{\"step\":3}\n{\"step\":1", 2), two + "\n");
  EXPECT_EQ(kept(two + std::string("\n\0\0\0\n", 5), 5), two + "\n");
  EXPECT_EQ(kept(two, 2), two + "\n");
  EXPECT_EQ(kept(two, 0), "");
  EXPECT_THAT([&] { kept("\n[{\"step\":1}]\n", 3); }, is_refused_with("Move it away"));
}

}  // namespace
}  // namespace moiety::test
