#include "parallel/experts/balancer.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace moiety {
namespace {

// All are relative to the mean rank's load.
constexpr double kEvenEnough = 1.05;  // up to here, a placement is left alone
constexpr double kGoal = 1.02;
constexpr double kSmallestGain = 0.03;
// A move to another host must help this many times as much as one within the host.
constexpr double kOtherHostPenalty = 1.5;

using Slots = std::vector<Slot>;

// The ranks of one group, numbered from 0.
class GroupBalancer {
 public:
  GroupBalancer(const ExpertPlacement& placement, const ExpertLayout& layout, Range group,
                std::span<const double> rows)
      : layout_(layout),
        group_(group),
        rows_(rows),
        mean_(std::accumulate(rows.begin(), rows.end(), 0.0) / static_cast<double>(group.size())),
        slots_(placement.slots.begin() + group.begin, placement.slots.begin() + group.end) {}

  double imbalance() const { return mean_ > 0 ? load(busiest()) / mean_ : 1; }
  const std::vector<Slots>& slots() const { return slots_; }

  // Swaps come first, because a replica's gradient has to be summed in every step.
  void balance() {
    merge_replicas();
    const int64_t most_moves = 4 * group_.size() * std::ssize(slots_.front());
    for (int64_t move = 0; move < most_moves && imbalance() > kGoal && swap(); ++move) {
    }
    for (int64_t move = 0; move < most_moves && imbalance() > kGoal && replicate(); ++move) {
    }
  }

 private:
  double rows_of(const Slot& slot) const {
    return slot.expert < 0 ? 0 : rows_[slot.expert] * slot.parts / kShareParts;
  }

  double load(size_t rank) const {
    double total = 0;
    for (const Slot& slot : slots_[rank]) total += rows_of(slot);
    return total;
  }

  size_t busiest() const {
    size_t found = 0;
    for (size_t rank = 1; rank < slots_.size(); ++rank) {
      if (load(rank) > load(found)) found = rank;
    }
    return found;
  }

  double worth(double gain, size_t from, size_t to) const {
    const auto host = [&](size_t rank) {
      return layout_.host_of(static_cast<int>(group_.begin + static_cast<int64_t>(rank)));
    };
    return host(from) == host(to) ? gain : gain / kOtherHostPenalty;
  }

  void merge_replicas() {
    std::vector<Slot*> kept(rows_.size());
    for (Slots& slots : slots_) {
      for (Slot& slot : slots) {
        if (slot.expert < 0) continue;
        Slot*& best = kept[slot.expert];
        Slot* other = &slot;
        if (best == nullptr || slot.parts > best->parts) std::swap(best, other);
        if (other != nullptr) *other = {};
      }
    }
    for (Slot* slot : kept) slot->parts = kShareParts;
  }

  // Trades an expert of the busiest rank for a lighter one. Each rank keeps its spare slots.
  bool swap() {
    const size_t from = busiest();
    const double top = load(from);
    double best = 0.002 * mean_;
    std::pair<Slot*, Slot*> chosen{};
    for (size_t to = 0; to < slots_.size(); ++to) {
      const double gap = top - load(to);
      for (Slot& heavy : slots_[from]) {
        for (Slot& light : slots_[to]) {
          const double moved = rows_of(heavy) - rows_of(light);
          const double value = worth(std::min(moved, gap - moved), from, to);
          if (light.expert < 0 || value <= best) continue;
          best = value;
          chosen = {&heavy, &light};
        }
      }
    }
    if (chosen.first != nullptr) std::swap(*chosen.first, *chosen.second);
    return chosen.first != nullptr;
  }

  // The rank's slot for the expert, or else an empty one, or else null.
  Slot* room_for(size_t rank, int32_t expert) {
    Slots& slots = slots_[rank];
    auto found = std::ranges::find(slots, expert, &Slot::expert);
    if (found == slots.end()) found = std::ranges::find(slots, -1, &Slot::expert);
    return found == slots.end() ? nullptr : &*found;
  }

  // Hands some of an expert's tokens from the busiest rank to one below the mean.
  bool replicate() {
    const size_t from = busiest();
    const double top = load(from);
    double best = 0;
    Slot* giver = nullptr;
    Slot* taker = nullptr;
    int32_t given = 0;
    for (size_t to = 0; to < slots_.size(); ++to) {
      const double other = load(to);
      const double wanted = std::min(top - mean_, mean_ - other);
      for (Slot& slot : slots_[from]) {
        Slot* room = wanted > 0 && rows_of(slot) > 0 ? room_for(to, slot.expert) : nullptr;
        if (room == nullptr) continue;
        const double part = rows_[slot.expert] / kShareParts;
        const double parts = std::clamp(std::round(wanted / part), 1.0, 1.0 * slot.parts);
        const double value = worth(std::min(parts * part, top - other - parts * part), from, to);
        if (value <= best) continue;
        best = value;
        giver = &slot;
        taker = room;
        given = static_cast<int32_t>(parts);
      }
    }
    if (giver == nullptr) return false;
    *taker = {giver->expert, taker->parts + given};
    giver->parts -= given;
    if (giver->parts == 0) *giver = {};
    return true;
  }

  const ExpertLayout& layout_;
  Range group_;
  std::span<const double> rows_;
  double mean_;
  std::vector<Slots> slots_;
};

// `wanted`, reordered so that the experts that were in `before` stand where they stood.
Slots in_old_slots(const Slots& wanted, const Slots& before) {
  Slots result(wanted.size());
  Slots arrivals;
  for (const Slot& slot : wanted) {
    if (slot.expert < 0) continue;
    const auto old = std::ranges::find(before, slot.expert, &Slot::expert);
    (old == before.end() ? arrivals.emplace_back() : result[old - before.begin()]) = slot;
  }
  for (const Slot& slot : arrivals) *std::ranges::find(result, -1, &Slot::expert) = slot;
  return result;
}

}  // namespace

ExpertPlacement rebalanced(const ExpertPlacement& current, const ExpertLayout& layout,
                           std::span<const double> rows) {
  ExpertPlacement result = current;
  for (int index = 0; index < layout.ep_groups(); ++index) {
    const Range group = layout.ep_group(index);
    GroupBalancer balancer(current, layout, group, rows);
    const double before = balancer.imbalance();
    if (before <= kEvenEnough) continue;
    balancer.balance();
    if (balancer.imbalance() > before - kSmallestGain) continue;
    for (int64_t rank = group.begin; rank < group.end; ++rank) {
      result.slots[rank] = in_old_slots(balancer.slots()[rank - group.begin], current.slots[rank]);
    }
  }
  return result;
}

}  // namespace moiety
