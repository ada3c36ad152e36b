#include "parallel/placement.h"

#include <gmock/gmock.h>

namespace moiety::test {
namespace {

using testing::ElementsAre;

TEST(Placement, SetsDifferInSizeWhenNothingDivides) {
  const Placement placement(5, 7, 3);
  EXPECT_THAT(placement.peers_of(1), ElementsAre(0, 1));
  EXPECT_THAT(placement.peers_of(2), ElementsAre(2, 3, 4));
  EXPECT_THAT(placement.experts_of(1), ElementsAre(3, 4, 5, 6));
  EXPECT_THAT(placement.holders_of(3), ElementsAre(1, 3));
  EXPECT_EQ(placement.slot_of(3, 3), 1);
}

TEST(Placement, EveryRankHoldsAnExpertAndEverySetHoldsAll) {
  for (int ranks = 1; ranks <= 9; ++ranks) {
    for (const int limit : {0, 1, 2, 4, 100}) {
      const Placement placement(ranks, 6, limit);
      size_t held = 0;
      for (int rank = 0; rank < ranks; ++rank) {
        EXPECT_FALSE(placement.experts_of(rank).empty());
        EXPECT_LE(std::ssize(placement.peers_of(rank)), limit == 0 ? 6 : limit);
        held += placement.experts_of(rank).size();
      }
      EXPECT_EQ(held, 6U * placement.sets());
    }
  }
}

}  // namespace
}  // namespace moiety::test
