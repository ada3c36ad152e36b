#pragma once

#include <cstdint>
#include <vector>

#include "runtime/base/portable.h"

namespace moiety {

// How a job's ranks form sets. Each set holds every expert, and its tokens stay within it.
class ExpertLayout {
 public:
  // `hosts` has a number for each rank. Sets have at most `largest_set` ranks (0 for no limit), and
  // never more ranks than experts; they may differ in size.
  ExpertLayout(std::vector<int> hosts, int experts, int largest_set, int spare_slots);

  int ranks() const { return static_cast<int>(hosts_.size()); }
  int experts() const { return experts_; }
  int ep_groups() const { return sets_; }
  int host_of(int rank) const { return hosts_[rank]; }

  // Neighbouring ranks, which usually share a host and so the fastest links.
  Range ep_group(int index) const { return Range{0, ranks()}.part(index, sets_); }
  Range ep_group_of(int rank) const;
  // Room for experts on a rank, the same throughout its set.
  int slots_of(int rank) const;

 private:
  std::vector<int> hosts_;
  int experts_;
  int sets_;
  int spare_slots_;
};

// An expert's tokens in one set are divided among its replicas there in these many parts.
inline constexpr int32_t kShareParts = 256;

struct Slot {
  int32_t expert = -1;  // -1 if it is empty
  int32_t parts = 0;    // of kShareParts

  bool operator==(const Slot&) const = default;
};

// Which rank holds which expert, in one layer.
struct ExpertPlacement {
  std::vector<std::vector<Slot>> slots;  // for each rank

  // Each set's ranks get consecutive experts, as evenly as they divide.
  static ExpertPlacement even(const ExpertLayout& layout);

  // Whether it has the layout's slots, and gives out all of each expert's parts in each set.
  bool fits(const ExpertLayout& layout) const;

  // For each expert, the ranks that hold it, in order.
  std::vector<std::vector<int>> holders(int experts) const;
  // For each of the rank's slots.
  std::vector<int32_t> experts_of(int rank) const;

  bool operator==(const ExpertPlacement&) const = default;
};

}  // namespace moiety
