#include "parallel/experts/placement.h"

#include <algorithm>

namespace moiety {

ExpertLayout::ExpertLayout(std::vector<int> hosts, int experts, int largest_set, int spare_slots)
    : hosts_(std::move(hosts)),
      experts_(experts),
      sets_(static_cast<int>(divide_up(
          ranks(), larger(1, largest_set == 0 ? experts : smaller(largest_set, experts))))),
      spare_slots_(spare_slots) {}

Range ExpertLayout::ep_group_of(int rank) const {
  return ep_group(static_cast<int>(((int64_t{rank} + 1) * sets_ - 1) / ranks()));
}

int ExpertLayout::slots_of(int rank) const {
  return static_cast<int>(
      smaller(experts_, divide_up(experts_, ep_group_of(rank).size()) + spare_slots_));
}

ExpertPlacement ExpertPlacement::even(const ExpertLayout& layout) {
  ExpertPlacement placement;
  for (int rank = 0; rank < layout.ranks(); ++rank) {
    const Range set = layout.ep_group_of(rank);
    const Range held = Range{0, layout.experts()}.part(rank - set.begin, set.size());
    std::vector<Slot>& slots = placement.slots.emplace_back(layout.slots_of(rank));
    for (int64_t slot = 0; slot < held.size(); ++slot) {
      slots[slot] = {static_cast<int32_t>(held.begin + slot), kShareParts};
    }
  }
  return placement;
}

bool ExpertPlacement::fits(const ExpertLayout& layout) const {
  if (std::ssize(slots) != layout.ranks()) return false;
  for (int index = 0; index < layout.ep_groups(); ++index) {
    std::vector<int64_t> parts(layout.experts());
    const Range set = layout.ep_group(index);
    for (auto rank = static_cast<int>(set.begin); rank < set.end; ++rank) {
      if (std::ssize(slots[rank]) != layout.slots_of(rank)) return false;
      for (const Slot& slot : slots[rank]) {
        if (slot.expert >= layout.experts() || (slot.expert >= 0) != (slot.parts > 0)) return false;
        if (slot.expert >= 0) parts[slot.expert] += slot.parts;
      }
    }
    if (std::ranges::count(parts, kShareParts) != layout.experts()) return false;
  }
  return true;
}

std::vector<std::vector<int>> ExpertPlacement::holders(int experts) const {
  std::vector<std::vector<int>> ranks(experts);
  for (int rank = 0; rank < std::ssize(slots); ++rank) {
    for (const Slot& slot : slots[rank]) {
      if (slot.expert >= 0) ranks[slot.expert].push_back(rank);
    }
  }
  return ranks;
}

std::vector<int32_t> ExpertPlacement::experts_of(int rank) const {
  std::vector<int32_t> experts;
  for (const Slot& slot : slots[rank]) experts.push_back(slot.expert);
  return experts;
}

}  // namespace moiety
