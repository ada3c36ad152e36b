#include "parallel/sharding.h"

#include <algorithm>
#include <numeric>

namespace moiety {
namespace {

constexpr int64_t kSmallestBucket = 1 << 16;
constexpr int64_t kLargestBucket = 1 << 24;
constexpr int64_t kAlignedElements = 64;

using Holders = std::shared_ptr<const std::vector<int>>;
using Run = std::pair<const Parameter*, Range>;

// Lays the runs end to end, and gives each holder an equal stretch.
void deal_out(const std::vector<Run>& runs, const Holders& holders, Bucket& bucket) {
  int64_t total = 0;
  for (const auto& [parameter, run] : runs) total += round_up(run.size(), kAlignedElements);
  const int64_t stretch = round_up(divide_up(total, std::ssize(*holders)), kAlignedElements);
  int64_t offset = 0;
  for (const auto& [parameter, run] : runs) {
    for (int64_t first = run.begin; first < run.end;) {
      const int64_t end = smaller(run.end, first + stretch - offset % stretch);
      bucket.shards.push_back({parameter, {first, end}, (*holders)[offset / stretch], holders});
      offset += round_up(end - first, kAlignedElements);
      first = end;
    }
  }
}

void add_expert_buckets(const Parameter& parameter, const Placement& placement, int rank,
                        std::vector<Bucket>& buckets) {
  const int64_t size = element_count(parameter.shape);
  const int64_t per_bucket = larger(1, kLargestBucket / size);
  for (int first = 0; first < placement.experts();) {
    if (first % per_bucket == 0) buckets.push_back({{&parameter}, {}});
    // Neighbouring experts with the same holders lie in neighbouring slots, and count as one run.
    const Holders holders = std::make_shared<std::vector<int>>(placement.holders_of(first));
    int end = first + 1;
    while (end < placement.experts() && end % per_bucket != 0 &&
           placement.holders_of(end) == *holders) {
      ++end;
    }
    if (std::ranges::binary_search(*holders, rank)) {
      const int64_t slot = placement.slot_of(rank, first);
      deal_out({{&parameter, {slot * size, (slot + end - first) * size}}}, holders, buckets.back());
    }
    first = end;
  }
}

}  // namespace

std::vector<Bucket> make_buckets(const ParameterStore& store, const Placement& placement, int rank,
                                 int ranks) {
  auto everyone = std::make_shared<std::vector<int>>(ranks);
  std::iota(everyone->begin(), everyone->end(), 0);
  int64_t replicated = 0;
  for (const Parameter& parameter : store.all()) {
    if (parameter.trained && !parameter.of_experts()) replicated += parameter.size();
  }
  // Enough buckets that most can leave while backward still runs.
  const int64_t capacity =
      round_up(std::clamp(replicated / 8, kSmallestBucket, kLargestBucket), kAlignedElements);

  std::vector<Bucket> buckets;
  std::vector<Run> runs;
  int64_t filled = 0;
  const auto close_bucket = [&] {
    if (runs.empty()) return;
    Bucket& bucket = buckets.emplace_back();
    for (const Run& run : runs) bucket.parameters.push_back(run.first);
    deal_out(runs, everyone, bucket);
    runs.clear();
    filled = 0;
  };
  for (const Parameter& parameter : store.all()) {
    if (!parameter.trained) continue;
    if (parameter.of_experts()) {
      add_expert_buckets(parameter, placement, rank, buckets);
      continue;
    }
    for (int64_t first = 0; first < parameter.size(); first += capacity) {
      const Range run{first, smaller(first + capacity, parameter.size())};
      if (filled + run.size() > capacity) close_bucket();
      runs.emplace_back(&parameter, run);
      filled += run.size();
    }
  }
  close_bucket();
  return buckets;
}

}  // namespace moiety
