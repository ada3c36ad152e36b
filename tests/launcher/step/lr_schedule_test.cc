#include "launcher/step/lr_schedule.h"

#include "tests/support/rig.h"

namespace moiety::test {
namespace {

TEST(Schedule, WarmsUpAndThenFollowsItsShape) {
  const auto rates = [](const char* schedule) {
    const config::Run run =
        small_run({schedule, "train.steps=110", "optimizer.warmup_steps=10",
                   "optimizer.learning_rate=1", "optimizer.min_learning_rate=0.2"});
    std::vector<double> result;
    for (const int step : {1, 10, 60, 99, 110, 500})
      result.push_back(learning_rate_at(run.optimizer(), step));
    return result;
  };
  EXPECT_TRUE(all_close(rates("optimizer.schedule=CONSTANT"), {0.1, 1, 1, 1, 1, 1}, 1e-12));
  EXPECT_TRUE(
      all_close(rates("optimizer.schedule=COSINE"), {0.1, 1, 0.6, 0.2236477, 0.2, 0.2}, 1e-7));
  EXPECT_TRUE(all_close(rates("optimizer.schedule=WSD"), {0.1, 1, 1, 0.6, 0.2, 0.2}, 1e-12));
}

}  // namespace
}  // namespace moiety::test
