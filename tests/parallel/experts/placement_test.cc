#include <gmock/gmock.h>

#include <cmath>
#include <numeric>
#include <random>

#include "launcher/memory/memory_plan.h"
#include "parallel/experts/balancer.h"
#include "parallel/sharding/buckets.h"
#include "tests/support/reference.h"

namespace moiety::test {
namespace {

using testing::ElementsAre;

// The busiest rank's rows over the mean rank's.
double rank_load_of(const ExpertPlacement& placement, const std::vector<double>& rows) {
  std::vector<double> loads;
  for (const std::vector<Slot>& slots : placement.slots) {
    double& load = loads.emplace_back();
    for (const Slot& slot : slots) load += slot.expert < 0 ? 0 : rows[slot.expert] * slot.parts;
  }
  return std::ranges::max(loads) * static_cast<double>(loads.size()) /
         std::reduce(loads.begin(), loads.end());
}

TEST(ExpertPlacement, SetsDifferInSizeWhenNothingDivides) {
  const ExpertLayout layout(std::vector<int>(5), 7, 3, 1);
  const ExpertPlacement placement = ExpertPlacement::even(layout);
  EXPECT_EQ(layout.ep_group_of(1).size(), 2);
  EXPECT_EQ(layout.ep_group_of(2).size(), 3);
  EXPECT_THAT(placement.experts_of(1), ElementsAre(3, 4, 5, 6, -1));
  EXPECT_THAT(placement.expert_data_parallel_groups(7)[3], ElementsAre(1, 3));
}

TEST(ExpertPlacement, EveryRankHoldsAnExpertAndEverySetHoldsAll) {
  for (int ranks = 1; ranks <= 13; ++ranks) {
    for (const int limit : {0, 1, 2, 4, 100}) {
      const ExpertLayout layout(std::vector<int>(ranks), 6, limit, 2);
      const ExpertPlacement placement = ExpertPlacement::even(layout);
      EXPECT_TRUE(placement.fits(layout));
      for (int rank = 0; rank < ranks; ++rank) {
        const Range set = layout.ep_group_of(rank);
        EXPECT_TRUE(set.begin <= rank && rank < set.end && set.size() <= (limit == 0 ? 6 : limit));
        EXPECT_GE(placement.experts_of(rank).front(), 0);
      }
    }
  }
}

TEST(ExpertPlacement, NoRankOwnsMoreWholeExpertsThanPlannedHoweverTheyMove) {
  constexpr int kLayers = 13;
  std::mt19937 random(1);
  for (const auto [ranks, experts, group] :
       {std::array{64, 8, 8}, {12, 30, 4}, {14, 30, 4}, {6, 5, 1}}) {
    const ExpertLayout layout(std::vector<int>(ranks), experts, group, 1);
    std::vector<int> owned(ranks);
    for (int layer = 0; layer < kLayers; ++layer) {
      std::vector<double> rows(experts);
      for (double& each : rows) each = std::lognormal_distribution<>(5, 1.5)(random);
      const ExpertPlacement moved = rebalanced(ExpertPlacement::even(layout), layout, rows);
      for (const int owner : owners_of_whole_experts(layout, moved, layer)) ++owned[owner];
    }
    EXPECT_LE(std::ranges::max(owned), most_owned_experts(layout, layout.slots_of(0), kLayers));
  }
  EXPECT_EQ(most_owned_experts(ExpertLayout(std::vector<int>(64), 8, 8, 0), 1, 32), 4);
}

TEST(Balancer, LeavesANearlyEvenLoadAlone) {
  const ExpertLayout layout(std::vector<int>(2), 4, 0, 2);
  const ExpertPlacement even = ExpertPlacement::even(layout);
  EXPECT_EQ(rebalanced(even, layout, std::vector<double>{104, 104, 96, 96}), even);
  EXPECT_EQ(rebalanced(even, layout, std::vector<double>(4)), even);
}

TEST(Balancer, SwapsWhereThatIsEnoughAndPrefersTheSameHost) {
  const ExpertLayout layout({0, 1, 1, 0, 1}, 10, 0, 0);
  std::vector<double> rows(10, 98);
  rows[0] = rows[1] = 108;
  EXPECT_THAT(rebalanced(ExpertPlacement::even(layout), layout, rows).experts_of(3),
              ElementsAre(0, 7));

  const ExpertLayout pair(std::vector<int>(2), 4, 0, 2);
  const ExpertPlacement swapped =
      rebalanced(ExpertPlacement::even(pair), pair, std::vector<double>{9, 9, 1, 1});
  EXPECT_THAT(swapped.expert_data_parallel_groups(4), testing::Each(testing::SizeIs(1)));
}

TEST(Balancer, ReplicatesExpertsThatNoRankCouldCarryAndDropsReplicasLater) {
  const ExpertLayout layout(std::vector<int>(4), 8, 0, 2);
  const std::vector<double> rows{480, 470, 5, 10, 15, 5, 10, 5};
  const ExpertPlacement after = rebalanced(ExpertPlacement::even(layout), layout, rows);
  EXPECT_LE(rank_load_of(after, rows), 1.03);
  EXPECT_THAT(rebalanced(after, layout, std::vector<double>(8, 100)).expert_data_parallel_groups(8),
              testing::Each(testing::SizeIs(1)));
}

TEST(Balancer, RandomLoadsGiveValidPlacementsThatAreNeverWorse) {
  for (const auto& [ranks, experts, spare] :
       std::vector<std::array<int, 3>>{{3, 7, 0}, {5, 5, 1}, {8, 64, 2}, {32, 32, 2}}) {
    const ExpertLayout layout(hosts_in_blocks(ranks, 4), experts, 0, spare);
    ExpertPlacement placement = ExpertPlacement::even(layout);
    for (uint64_t seed = 0; seed < 6; ++seed) {
      std::vector<double> rows = reference::random_values(experts, seed);
      for (double& value : rows) value = std::round(1000 * std::exp(value));
      const ExpertPlacement next = rebalanced(placement, layout, rows);
      ASSERT_TRUE(next.fits(layout));
      EXPECT_LE(rank_load_of(next, rows), spare == 2 ? 1.1 : rank_load_of(placement, rows));
      for (int rank = 0; rank < ranks; ++rank) {
        const std::vector<int32_t> was = placement.experts_of(rank);
        const std::vector<int32_t> is = next.experts_of(rank);
        for (size_t slot = 0; slot < is.size(); ++slot) {
          if (is[slot] < 0) continue;
          EXPECT_EQ(std::ranges::count(is, is[slot]), 1);
          EXPECT_TRUE(was[slot] == is[slot] || std::ranges::count(was, is[slot]) == 0);
        }
      }
      placement = next;
    }
  }
}

}  // namespace
}  // namespace moiety::test
