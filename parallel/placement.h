#pragma once

#include <cstdint>
#include <vector>

namespace moiety {

// Which rank holds which expert. The ranks form sets; each set holds every expert once, and its
// tokens stay within it. Sets may differ in size, and their ranks in how many experts they hold.
class Placement {
 public:
  // Sets have at most `largest_set` ranks (0 for no limit), and never more ranks than experts.
  Placement(int ranks, int experts, int largest_set);

  int experts() const { return static_cast<int>(sets_.front().holder_of.size()); }
  int sets() const { return static_cast<int>(sets_.size()); }

  // The ranks of this rank's set, in order.
  const std::vector<int>& peers_of(int rank) const { return set_of(rank).ranks; }
  // The rank that computes the expert for this rank's tokens.
  int holder_for(int rank, int expert) const { return set_of(rank).holder_of[expert]; }
  // One rank of each set, in order.
  std::vector<int> holders_of(int expert) const;
  // In the order of its slots.
  const std::vector<int32_t>& experts_of(int rank) const { return experts_of_[rank]; }
  int slot_of(int rank, int expert) const;

 private:
  struct Set {
    std::vector<int> ranks;
    std::vector<int> holder_of;
  };

  const Set& set_of(int rank) const { return sets_[set_index_[rank]]; }

  std::vector<Set> sets_;
  std::vector<int> set_index_;
  std::vector<std::vector<int32_t>> experts_of_;
};

}  // namespace moiety
