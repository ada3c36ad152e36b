#include "parallel/pipeline/order.h"

#include <gmock/gmock.h>

#include <map>

namespace moiety::test {
namespace {

using Splitting = ExecutionOptions::Splitting;

// In forward passes of a whole stage.
double idle_time_of(const PipelineShape& shape) {
  double end = 0;
  for (const auto& actions : timetable_of(shape, std::vector(shape.chunks, 1.0)))
    end = std::max(end, actions.back().end);
  return end * shape.stages / shape.chunks - 3 * static_cast<double>(shape.micro_batches);
}

TEST(PipelineOrder, TakesEachPassOnceAndNeverWaitsInACircle) {
  for (int stages = 2; stages <= 7; ++stages) {
    for (int turns = 1; turns <= 3; ++turns) {
      for (int64_t count = 1; count <= 23; ++count) {
        for (const Splitting splitting : {Splitting::kNone, Splitting::kLast, Splitting::kAll}) {
          std::map<std::pair<int, int64_t>, double> time;
          for (const auto& actions : timetable_of({stages, stages * turns, count, splitting},
                                                  std::vector(int64_t{stages} * turns, 1.0))) {
            for (const PipelineAction& action : actions)
              time[{action.chunk, action.micro_batch}] += action.end - action.begin;
          }
          ASSERT_EQ(std::ssize(time), count * stages * turns);
          ASSERT_THAT(time, testing::Each(testing::Pair(testing::_, 3)));
        }
      }
    }
  }
}

TEST(PipelineOrder, PairsPassesOfDifferentMicroBatchesAndIdlesNoLonger) {
  for (int stages = 1; stages <= 7; ++stages) {
    for (int turns = 1; turns <= (stages == 1 ? 1 : 3); ++turns) {
      for (int64_t count = 1; count <= 23; ++count) {
        const PipelineShape shape{stages, stages * turns, count, Splitting::kLast, true};
        const Timetable table = timetable_of(shape, std::vector(shape.chunks, 1.0));
        for (int stage = 0; stage < stages; ++stage) {
          const std::vector<PipelineAction>& actions = table[stage];
          int64_t pairs = 0;
          double busy = 0;
          for (size_t index = 0; index < actions.size(); ++index) {
            busy += actions[index].end - actions[index].begin;
            if (!actions[index].paired) continue;
            ++pairs;
            ASSERT_EQ(actions[index].kind, PipelineAction::Kind::kForward);
            ASSERT_EQ(actions.at(index + 1).kind, PipelineAction::Kind::kBackward);
            ASSERT_GT(actions[index].micro_batch, actions[index + 1].micro_batch);
          }
          ASSERT_EQ(pairs, std::max<int64_t>(0, count * turns - shape.ahead(stage)));
          ASSERT_EQ(busy, 3 * count * turns);
        }
      }
      const int64_t count = int64_t{4} * stages;
      EXPECT_LE(idle_time_of({stages, stages * turns, count, Splitting::kNone, true}),
                idle_time_of({stages, stages * turns, count, Splitting::kNone}))
          << stages << " " << turns;
    }
  }
}

TEST(PipelineOrder, IdlesAsItsFormulaSays) {
  for (const int stages : {2, 4, 8}) {
    const int64_t count = int64_t{4} * stages;
    EXPECT_EQ(idle_time_of({stages, stages, count, Splitting::kNone}), 3 * (stages - 1));
    EXPECT_EQ(idle_time_of({stages, 2 * stages, count, Splitting::kNone}), 1.5 * (stages - 1));
    EXPECT_LE(idle_time_of({stages, stages, count, Splitting::kAll}), 2 * (stages - 1));
    EXPECT_LE(idle_time_of({stages, 2 * stages, count, Splitting::kAll}), 0.5 * (stages - 1));
    EXPECT_LT(idle_time_of({stages, stages, count, Splitting::kLast}), 3 * (stages - 1));
  }
}

TEST(PipelineOrder, StagesAreCutByCost) {
  EXPECT_THAT(cut_by_cost(std::vector{0.0, 1.0, 1.0, 1.0, 1.0, 1.0, 3.0}, 2),
              testing::ElementsAre(5));
  EXPECT_THAT(cut_by_cost(std::vector{4.0, 1.0, 1.0, 1.0, 1.0, 4.0}, 3),
              testing::ElementsAre(1, 5));
  EXPECT_THAT(cut_by_cost(std::vector{0.0, 1.0, 1.0}, 3), testing::ElementsAre(1, 2));
}

}  // namespace
}  // namespace moiety::test
