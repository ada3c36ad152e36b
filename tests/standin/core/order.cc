#include "tests/standin/core/order.h"

#include <algorithm>
#include <deque>
#include <unordered_set>

#include "tests/standin/core/findings.h"

namespace moiety::standin {
namespace {

struct OpHistory {
  struct Entry {
    Tick start;
    const std::string* name;
  };
  std::unordered_set<std::string> names;
  std::deque<Entry> entries;
};

}  // namespace

void Clock::join(const Clock& other) {
  std::ranges::transform(ticks, other.ticks, ticks.begin(), std::ranges::max);
}

bool Clock::covers(const Clock& other) const {
  return std::ranges::equal(ticks, other.ticks, std::greater_equal<>());
}

void Execution::begin_op(int stream, const Clock& known, const std::string& name) {
  stream_ = stream;
  known_ = &known;
  trusts_threads_ = false;
  begin_block();
  op_start_ = block_start_;
  auto& [names, entries] = never_destroyed<OpHistory>();
  entries.push_back({op_start_, &*names.insert(name).first});
}

void Execution::begin_block() {
  block_start_ = advance();
  thread_ = 0;
}

void Execution::pass_warp_barrier(int warp, uint32_t lanes) {
  const WarpBarrier barrier{advance(), lanes};
  for (int lane = 0; lane < kWarpSize; ++lane) {
    if ((lanes >> lane & 1U) != 0) warp_barriers_[warp * kWarpSize + lane] = barrier;
  }
}

std::string Execution::describe(Stamp stamp) {
  if (stamp.tick == 0) return "its allocation";
  const auto& entries = never_destroyed<OpHistory>().entries;
  const auto next =
      std::ranges::upper_bound(entries, Tick{stamp.tick}, {}, &OpHistory::Entry::start);
  return concat(*std::prev(next)->name, " on stream ", uint64_t{stamp.stream});
}

}  // namespace moiety::standin
