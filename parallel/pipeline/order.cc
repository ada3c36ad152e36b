#include "parallel/pipeline/order.h"

#include <algorithm>
#include <cmath>
#include <deque>
#include <numeric>

#include "runtime/base/error.h"
#include "runtime/base/portable.h"

namespace moiety {

int64_t PipelineShape::largest_round() const {
  return divide_up(micro_batches, larger(1, micro_batches / stages));
}

// A pair needs both its inputs at its start, and gives both outputs only at its end.
int64_t PipelineShape::ahead(int stage) const {
  const int64_t later = stages - 1 - stage;
  if (chunks == stages && !pairs) return later;
  return 2 * later + (chunks / stages - 1) * largest_round() + (pairs ? 1 : 0);
}

PipelineShape PipelineShape::shortened() const {
  PipelineShape shorter = *this;
  shorter.micro_batches = smaller(micro_batches, int64_t{4} * stages);
  while (shorter.largest_round() != largest_round()) ++shorter.micro_batches;
  return shorter;
}

std::vector<PipelineAction> actions_of_stage(const PipelineShape& shape, int stage) {
  using Kind = PipelineAction::Kind;
  const auto [stages, chunks, micro_batches, splitting, pairs] = shape;
  const int turns = chunks / stages;
  // A round of micro-batches passes all of a stage's chunks before the next begins. With at least
  // as many as there are stages, the first is back by the time that it is needed.
  const int64_t rounds = larger(1, micro_batches / stages);
  std::vector<PipelineAction> forward;
  std::vector<PipelineAction> backward;
  for (int64_t round = 0; round < rounds; ++round) {
    const Range own = Range{0, micro_batches}.part(round, rounds);
    for (int turn = 0; turn < turns; ++turn) {
      for (int64_t index = own.begin; index < own.end; ++index) {
        forward.push_back({Kind::kForward, turn * stages + stage, index});
        backward.push_back({Kind::kBackward, (turns - 1 - turn) * stages + stage, index});
      }
    }
  }
  const int64_t count = std::ssize(forward);
  const int64_t ahead = shape.ahead(stage);
  // A waiting weight gradient holds up to twice a forward pass's memory. Later stages have room for
  // so many, since they are less far ahead than the first.
  const size_t lag = turns == 1 ? stage / 2 : stage;
  int64_t first_split = splitting == ExecutionOptions::Splitting::kAll ? 0 : count - stages;
  if (splitting == ExecutionOptions::Splitting::kNone || (turns == 1 && stage == 0))
    first_split = count;

  std::vector<PipelineAction> actions;
  std::deque<PipelineAction> waiting;
  auto next = forward.begin();
  for (int64_t index = 0; index < count; ++index) {
    while (next - forward.begin() < smaller(count, index + ahead + 1)) actions.push_back(*next++);
    const bool paired = pairs && index + ahead < count;
    if (paired) actions.back().paired = true;
    PipelineAction& action = actions.emplace_back(backward[index]);
    if (paired || index < first_split) continue;
    action.kind = Kind::kToInputs;
    waiting.push_back({Kind::kToWeights, action.chunk, action.micro_batch});
    if (waiting.size() <= lag) continue;
    actions.push_back(waiting.front());
    waiting.pop_front();
  }
  actions.insert(actions.end(), waiting.begin(), waiting.end());
  return actions;
}

Timetable timetable_of(const PipelineShape& shape, std::span<const double> costs, bool recomputes) {
  using Kind = PipelineAction::Kind;
  Timetable table;
  size_t left = 0;
  for (int stage = 0; stage < shape.stages; ++stage)
    left += table.emplace_back(actions_of_stage(shape, stage)).size();
  std::vector<double> ends(2 * shape.micro_batches * shape.chunks, -1);
  const auto end_of = [&](const PipelineAction& like, int chunk) -> double& {
    return ends[(like.micro_batch * shape.chunks + chunk) * 2 +
                (like.kind == Kind::kForward ? 0 : 1)];
  };
  const auto arrival_of = [&](const PipelineAction& action) {
    const int source = action.source();
    return 0 <= source && source < shape.chunks ? end_of(action, source) : 0;
  };
  std::vector<size_t> done(shape.stages);
  while (left > 0) {
    const size_t before = left;
    for (int stage = 0; stage < shape.stages; ++stage) {
      for (size_t& index = done[stage]; index < table[stage].size();) {
        const auto together =
            std::span(table[stage]).subspan(index, table[stage][index].paired ? 2 : 1);
        if (std::ranges::any_of(together, [&](const auto& each) { return arrival_of(each) < 0; }))
          break;
        double begin = index == 0 ? 0 : table[stage][index - 1].end;
        double time = 0;
        for (const PipelineAction& action : together) {
          begin = std::max(begin, arrival_of(action));
          time += costs[action.chunk] * (action.kind != Kind::kBackward ? 1 : recomputes ? 3 : 2);
        }
        for (PipelineAction& action : together) {
          action.begin = action.end = begin + time;
          if (action.kind != Kind::kToWeights) end_of(action, action.chunk) = action.end;
        }
        together.front().begin = begin;
        index += together.size();
        left -= together.size();
      }
    }
    require(left < before, "the pipeline's stages would wait for each other");
  }
  return table;
}

// The least sum of squares, by dynamic programming.
std::vector<int> cut_by_cost(std::span<const double> costs, int chunks) {
  const auto units = static_cast<int>(costs.size());
  require(chunks <= units, "a pipeline has more chunks than units");
  std::vector<double> before(units + 1);
  std::partial_sum(costs.begin(), costs.end(), before.begin() + 1);
  // For so many chunks that end before each unit: their sum, and where the last begins.
  std::vector best(chunks + 1, std::vector<std::pair<double, int>>(units + 1, {HUGE_VAL, 0}));
  best[0][0].first = 0;
  for (int count = 1; count <= chunks; ++count) {
    for (int end = count; end <= units; ++end) {
      for (int begin = count - 1; begin < end; ++begin) {
        const double cost = before[end] - before[begin];
        best[count][end] =
            std::min(best[count][end], {best[count - 1][begin].first + cost * cost, begin});
      }
    }
  }
  std::vector<int> cuts(chunks - 1);
  for (int count = chunks, end = units; count > 1; --count)
    cuts[count - 2] = end = best[count][end].second;
  return cuts;
}

}  // namespace moiety
