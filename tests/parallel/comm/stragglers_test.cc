#include "parallel/comm/stragglers.h"

#include <gmock/gmock.h>

namespace moiety::test {
namespace {

TEST(RollCall, BlamesTheSilentThenTheBusyThenTheLinks) {
  using testing::StartsWith;
  EXPECT_THAT(name_stragglers({{"a", "sum"}, {"a", ""}, {"b", {}}}),
              StartsWith("rank 2 on b did not"));
  EXPECT_THAT(name_stragglers({{"a", "sum"}, {"a", ""}}), StartsWith("rank 1 on a did not"));
  EXPECT_THAT(name_stragglers({{"a", "sum"}, {"b", "gather"}}),
              testing::HasSubstr("rank 1 on b in gather; rank 0 on a in sum"));
  EXPECT_THAT(name_stragglers(std::vector<RankStatus>(20)), testing::HasSubstr("and 12 more"));
}

}  // namespace
}  // namespace moiety::test
