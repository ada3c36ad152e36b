#include "parallel/sharding/buckets.h"

#include <algorithm>
#include <numeric>

namespace moiety {
namespace {

constexpr int64_t kSmallestBucket = 1 << 16;
constexpr int64_t kLargestBucket = 1 << 24;
constexpr int64_t kAlignedElements = 64;

using Holders = std::shared_ptr<const std::vector<int>>;
using Run = std::pair<const Parameter*, Range>;

int64_t stretch_size(int64_t total, int64_t holders) {
  return round_up(divide_up(total, holders), kAlignedElements);
}

// Lays the runs end to end, and gives each holder an equal stretch.
Bucket dealt_out(const std::vector<Run>& runs, const Holders& holders) {
  Bucket bucket;
  int64_t total = 0;
  for (const auto& [parameter, run] : runs) total += round_up(run.size(), kAlignedElements);
  const int64_t stretch = stretch_size(total, std::ssize(*holders));
  int64_t offset = 0;
  for (const auto& [parameter, run] : runs) {
    bucket.parameters.push_back(parameter);
    for (int64_t first = run.begin; first < run.end;) {
      const int64_t end = smaller(run.end, first + stretch - offset % stretch);
      bucket.shards.push_back({parameter, -1, {first, end}, (*holders)[offset / stretch], holders});
      offset += round_up(end - first, kAlignedElements);
      first = end;
    }
  }
  return bucket;
}

void add_expert_buckets(const Parameter& parameter, const ExpertGroup& group,
                        std::vector<Bucket>& buckets) {
  const int64_t size = element_count(parameter.shape);
  const int64_t per_bucket = experts_in_bucket(size);
  const auto all_holders = group.placement(parameter.layer).holders(group.layout().experts());
  for (int32_t expert = 0; expert < std::ssize(all_holders); ++expert) {
    if (expert % per_bucket == 0) buckets.push_back({{&parameter}, {}});
    const int64_t slot = parameter.slot_of(expert);
    if (slot == parameter.slots()) continue;
    const Holders holders = std::make_shared<std::vector<int>>(all_holders[expert]);
    for (int64_t index = 0; index < std::ssize(*holders); ++index) {
      const Range part = stretch_of(parameter, index, std::ssize(*holders));
      if (part.size() == 0) break;
      buckets.back().shards.push_back({&parameter,
                                       expert,
                                       {slot * size + part.begin, slot * size + part.end},
                                       (*holders)[index],
                                       holders});
    }
  }
}

}  // namespace

// Enough buckets that most can leave while backward still runs.
int64_t bucket_capacity(int64_t replicated) {
  return round_up(std::clamp(replicated / 16, kSmallestBucket, kLargestBucket), kAlignedElements);
}

int64_t experts_in_bucket(int64_t size) { return larger(1, kLargestBucket / size); }

Range stretch_of(const Parameter& parameter, int64_t index, int64_t holders) {
  const int64_t size = element_count(parameter.shape);
  const int64_t stretch = stretch_size(size, holders);
  return {smaller(size, index * stretch), smaller(size, (index + 1) * stretch)};
}

std::vector<Bucket> make_buckets(const ParameterStore& store, const ExpertGroup& group) {
  auto everyone = std::make_shared<std::vector<int>>(group.layout().ranks());
  std::iota(everyone->begin(), everyone->end(), 0);
  int64_t replicated = 0;
  for (const Parameter& parameter : store.all()) {
    if (parameter.trained && !parameter.of_experts()) replicated += parameter.size();
  }
  const int64_t capacity = bucket_capacity(replicated);

  std::vector<Bucket> buckets;
  std::vector<Run> runs;
  int64_t filled = 0;
  const auto close_bucket = [&] {
    if (!runs.empty()) buckets.push_back(dealt_out(runs, everyone));
    runs.clear();
    filled = 0;
  };
  for (const Parameter& parameter : store.all()) {
    if (!parameter.trained) continue;
    if (parameter.of_experts()) {
      add_expert_buckets(parameter, group, buckets);
      continue;
    }
    for (int64_t first = 0; first < parameter.size(); first += capacity) {
      const Range run{first, smaller(first + capacity, parameter.size())};
      // The first parameter is gathered before any other has been updated.
      const bool differs =
          !runs.empty() && (runs.back().first->late != parameter.late ||
                            (runs.back().first->index == 0 && parameter.index > 0));
      if (differs || filled + run.size() > capacity) close_bucket();
      runs.emplace_back(&parameter, run);
      filled += run.size();
    }
  }
  close_bucket();
  std::ranges::stable_sort(buckets, std::less<>(),
                           [](const Bucket& bucket) { return bucket.parameters.front()->index; });
  return buckets;
}

}  // namespace moiety
