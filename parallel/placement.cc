#include "parallel/placement.h"

#include <algorithm>

#include "runtime/core/portable.h"

namespace moiety {

Placement::Placement(int ranks, int experts, int largest_set) : experts_of_(ranks) {
  const int64_t limit = larger(1, largest_set == 0 ? experts : smaller(largest_set, experts));
  const int64_t set_count = divide_up(ranks, limit);
  for (int index = 0; index < set_count; ++index) {
    // Neighbouring ranks usually share a host, and so the fastest links.
    const Range members = Range{0, ranks}.part(index, set_count);
    Set& set = sets_.emplace_back();
    for (auto rank = static_cast<int>(members.begin); rank < members.end; ++rank) {
      set.ranks.push_back(rank);
      set_index_.push_back(index);
      const Range held = Range{0, experts}.part(rank - members.begin, members.size());
      for (auto expert = static_cast<int32_t>(held.begin); expert < held.end; ++expert) {
        set.holder_of.push_back(rank);
        experts_of_[rank].push_back(expert);
      }
    }
  }
}

std::vector<int> Placement::holders_of(int expert) const {
  std::vector<int> holders;
  holders.reserve(sets_.size());
  for (const Set& set : sets_) holders.push_back(set.holder_of[expert]);
  return holders;
}

int Placement::slot_of(int rank, int expert) const {
  return static_cast<int>(std::ranges::find(experts_of_[rank], expert) - experts_of_[rank].begin());
}

}  // namespace moiety
