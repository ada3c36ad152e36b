#include "launcher/step/load_tally.h"

#include <numeric>

#include "model/config/expert_sets.h"

namespace moiety {
namespace {

double sum_of(std::span<const double> values) { return std::reduce(values.begin(), values.end()); }

}  // namespace

LoadTally::LoadTally(const LocalModel& model, StepSums& sums)
    : group_(model.group),
      world_(model.world()),
      sums_(sums),
      outputs_(router_outputs(model.decoder.settings())),
      top_k_(model.decoder.settings().router().top_k()),
      slot_rows_(layers_, std::vector<double>(group_.layout().slots_of(world_.rank()))) {}

void LoadTally::on_routing(Tape& tape, const Pass& pass, const Routed& routed) {
  if (tape.recomputing()) return;
  ops::tally_load(routed.routing, routed.routing.counts, pass.sequences, routed.capacity_factor,
                  sums_.on_device(chosen_.part(routed.layer, layers_)),
                  sums_.on_device(computed_.part(routed.layer, layers_)));
}

void LoadTally::on_dispatch(const Tape& tape, int layer, const std::vector<int64_t>& slot_rows) {
  if (tape.recomputing()) return;
  for (size_t slot = 0; slot < slot_rows.size(); ++slot)
    slot_rows_[layer][slot] += real(slot_rows[slot]);
}

void LoadTally::add_own_rows() {
  for (int layer = 0; layer < layers_; ++layer) {
    // A rank that is alone in its group computes its own tokens' choices.
    const std::span<const double> rows = group_.alone() ? real_rows(layer) : slot_rows_[layer];
    sums_[by_rank_.part(layer, layers_)][world_.rank()] = sum_of(rows);
    const std::vector<Storage>& offloadable = group_.parameters(layer).front()->kept;
    for (size_t slot = 0; slot < offloadable.size(); ++slot) {
      if (offloadable[slot].value.memory() == Memory::kDevice) sums_[resident_][0] += rows[slot];
    }
  }
}

void LoadTally::report(StepReport& report) {
  const double chosen = sum_of(sums_[chosen_]);
  const double computed = sum_of(sums_[computed_]);
  report.chosen.assign(sums_[chosen_].begin(), sums_[chosen_].end());
  if (chosen > 0) report.dropped = (chosen - computed) / chosen;
  double ratios = 0;
  double multiplied = 0;
  for (int64_t layer = 0; layer < layers_; ++layer) {
    const auto rows = real_rows(layer);
    multiplied += sum_of(rows);
    report.expert_tokens.emplace_back(rows.begin(), rows.end());
    const auto loads = sums_[by_rank_.part(layer, layers_)];
    const double mean = sum_of(loads) / group_.layout().stage_size();
    ratios += mean > 0 ? std::ranges::max(loads) / mean : 1;
  }
  if (layers_ > 0) report.rank_load = ratios / real(layers_);
  if (group_.options().resident_share < 1 && layers_ > 0)
    report.extras.emplace_back("resident_rows", sums_[resident_][0] / std::max(1.0, multiplied));
  if (outputs_ > experts_)
    report.extras.emplace_back("experts_per_token", top_k_ * multiplied / std::max(1.0, chosen));
}

}  // namespace moiety
