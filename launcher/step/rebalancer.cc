#include "launcher/step/rebalancer.h"

#include <algorithm>

#include "parallel/experts/balancer.h"

namespace moiety {

Rebalancer::Rebalancer(int64_t every, LocalModel& model, ShardedOptimizer& optimizer)
    : every_(every),
      group_(model.group),
      optimizer_(optimizer),
      rows_(group_.layers(), std::vector<double>(group_.layout().experts())),
      rows_at_look_(rows_) {}

void Rebalancer::after_step(StepReport& report) {
  if (every_ == 0) return;
  for (size_t layer = 0; layer < rows_.size(); ++layer) {
    std::ranges::transform(rows_[layer], report.expert_tokens[layer], rows_[layer].begin(),
                           [](double sum, int64_t rows) { return sum + real(rows); });
  }
  if (report.step % every_ != 0) return;
  std::vector<ExpertPlacement> placements;
  for (int layer = 0; layer < group_.layers(); ++layer) {
    placements.push_back(rebalanced(group_.placements()[layer], group_.layout(), rows_[layer]));
  }
  report.extras.emplace_back("experts_moved", optimizer_.move_experts(placements));
  rows_at_look_ = rows_;
  keep_busiest_resident();
  for (std::vector<double>& rows : rows_) std::ranges::fill(rows, 0);
}

void Rebalancer::keep_busiest_resident() {
  std::vector<double> slot_rows;
  for (int layer = 0; layer < group_.layers(); ++layer) {
    if (group_.stage_of_layer(layer) != group_.stage()) continue;
    for (const Slot& slot :
         group_.placements()[layer].slots[group_.communicator().world().rank()]) {
      slot_rows.push_back(slot.expert < 0 ? -1 : rows_at_look_[layer][slot.expert] * slot.parts);
    }
  }
  optimizer_.keep_busiest_resident(slot_rows);
}

checkpoint::Balance Rebalancer::state() const {
  checkpoint::Balance balance;
  for (int rank = 0; rank < group_.layout().ranks(); ++rank) {
    balance.add_slots(group_.layout().slots_of(rank));
  }
  for (int index = 0; index < group_.layers(); ++index) {
    checkpoint::Balance::Layer& layer = *balance.add_layers();
    for (const std::vector<Slot>& slots : group_.placements()[index].slots) {
      for (const Slot& slot : slots) {
        layer.add_experts(slot.expert);
        layer.add_parts(slot.parts);
      }
    }
    for (const double rows : rows_[index]) layer.add_rows(static_cast<int64_t>(rows));
    for (const double rows : rows_at_look_[index])
      layer.add_rows_at_look(static_cast<int64_t>(rows));
  }
  return balance;
}

void Rebalancer::restore(const checkpoint::Balance& stored) {
  std::vector<ExpertPlacement> placements;
  for (int index = 0; index < group_.layers(); ++index) {
    const checkpoint::Balance::Layer layer =
        index < stored.layers_size() ? stored.layers(index) : checkpoint::Balance::Layer();
    rows_[index].assign(layer.rows().begin(), layer.rows().end());
    rows_[index].resize(group_.layout().experts());
    rows_at_look_[index].assign(layer.rows_at_look().begin(), layer.rows_at_look().end());
    rows_at_look_[index].resize(group_.layout().experts());
    ExpertPlacement placement;
    const int slots_stored = std::min(layer.experts_size(), layer.parts_size());
    int next = 0;
    for (const int32_t count : stored.slots()) {
      std::vector<Slot>& slots = placement.slots.emplace_back();
      for (; std::ssize(slots) < count && next < slots_stored; ++next) {
        slots.push_back({layer.experts(next), layer.parts(next)});
      }
    }
    placements.push_back(placement.fits(group_.layout()) ? placement
                                                         : ExpertPlacement::even(group_.layout()));
  }
  if (placements != group_.placements()) {
    // The weights are loaded only afterwards, and the move must not read undefined memory.
    for (const Slice& slice : group_.store().value_slices()) slice.data.clear();
  }
  optimizer_.move_experts(placements);
  // Muon's batches, and so its last bits, depend on which experts are resident.
  const auto has_rows = [](const auto& rows) { return std::ranges::max(rows) > 0; };
  if (std::ranges::any_of(rows_at_look_, has_rows)) keep_busiest_resident();
}

}  // namespace moiety
