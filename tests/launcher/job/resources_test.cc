#include "launcher/job/resources.h"

#include <gmock/gmock.h>

namespace moiety::test {
namespace {

TEST(GpuChoice, IsRightWhetherATaskSeesOneGpuOrAll) {
  for (int local_rank = 0; local_rank < 8; ++local_rank) {
    EXPECT_EQ(gpu_for(local_rank, 1), 0);
    EXPECT_EQ(gpu_for(local_rank, 8), local_rank);
  }
}

TEST(GpuChoice, ARankThatIsBoundToOneCoreIsToldHowToGetMore) {
  EXPECT_THAT(
      shortage_of_cpus(2, 2).value_or(""),
      testing::ContainsRegex("2 CPUs .* NCCL's proxy .* at least 3: mpirun --bind-to none"));
  EXPECT_TRUE(shortage_of_cpus(1, 1));
  EXPECT_FALSE(shortage_of_cpus(2, 1));
  EXPECT_FALSE(shortage_of_cpus(3, 8));
}

}  // namespace
}  // namespace moiety::test
