#pragma once

#include <algorithm>
#include <vector>

#include "runtime/base/portable.h"

namespace moiety {

// Ranks that take part in a collective, in order.
using ProcessGroup = std::vector<int>;

// The device mesh: where a job's ranks are, and which of them work together. All ranks are data
// parallel. They also form expert-parallel (EP) groups, each of which holds every expert and keeps
// its tokens to itself. The ranks that hold one expert are its expert data-parallel group, which
// ExpertPlacement gives.
class Mesh {
 public:
  // `hosts` has a number for each rank. EP groups may differ in size by one.
  Mesh(std::vector<int> hosts, int64_t largest_ep_group)
      : hosts_(std::move(hosts)),
        ep_groups_(static_cast<int>(divide_up(ranks(), largest_ep_group))) {}

  int ranks() const { return static_cast<int>(hosts_.size()); }
  int host_of(int rank) const { return hosts_[rank]; }

  int ep_groups() const { return ep_groups_; }
  // Neighbouring ranks, which usually share a host and so the fastest links.
  Range ep_group(int index) const { return Range{0, ranks()}.part(index, ep_groups_); }
  Range ep_group_of(int rank) const {
    return ep_group(static_cast<int>(((int64_t{rank} + 1) * ep_groups_ - 1) / ranks()));
  }

  ProcessGroup data_parallel_group() const { return listed({0, ranks()}); }
  ProcessGroup expert_parallel_group(int rank) const { return listed(ep_group_of(rank)); }
  // Those of the rank's EP group that are on its host.
  ProcessGroup host_group(int rank) const {
    ProcessGroup group = expert_parallel_group(rank);
    std::erase_if(group, [&](int other) { return host_of(other) != host_of(rank); });
    return group;
  }

 private:
  static ProcessGroup listed(Range ranks) {
    ProcessGroup group;
    for (int64_t rank = ranks.begin; rank < ranks.end; ++rank)
      group.push_back(static_cast<int>(rank));
    return group;
  }

  std::vector<int> hosts_;
  int ep_groups_;
};

// The group's size if the rank is not in it.
inline int64_t rank_in(const ProcessGroup& group, int rank) {
  return std::ranges::find(group, rank) - group.begin();
}

}  // namespace moiety
