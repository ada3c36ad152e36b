#include "launcher/train/step_totals.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace moiety {
namespace {

double sum_of(std::span<const double> values) { return std::reduce(values.begin(), values.end()); }

}  // namespace

StepTotals::StepTotals(const config::Run& run, LocalModel& model, double targets, double sequences)
    : model_(model),
      weights_{1,
               run.loss().balance(),
               run.loss().importance(),
               run.loss().diversity(),
               run.loss().router_diversity(),
               run.loss().z()},
      layers_(moe_layer_count(run.model())),
      experts_(run.model().experts().count()),
      targets_(targets),
      sequences_(sequences),
      totals_(Tensor::zeros(model.store.device(), DType::kF64, {kLoadStart + 2 * load_size()})) {}

LossTerm StepTotals::term(Term which) const {
  const double count = which == kLanguage ? targets_ : sequences_ * static_cast<double>(layers_);
  return {totals_.slice({which, which + 1}), 1 / std::max(1.0, count),
          static_cast<float>(weights_[which])};
}

RouterObjective StepTotals::router_objective() const {
  const auto load = [&](int64_t first) {
    return totals_.slice({first, first + load_size()}).reshaped({layers_, experts_});
  };
  return {{term(kBalance), term(kImportance), term(kZ)},
          term(kDiversity),
          term(kRouterDiversity),
          load(kLoadStart),
          load(kLoadStart + load_size())};
}

// Appends [MoE layers, ranks], with the rows that this rank computed in each layer, then each
// rank's peak of memory, and last how many of those rows resident experts served.
void StepTotals::add_rank_loads(std::vector<double>& totals) const {
  const World& world = model_.world();
  const int64_t first = std::ssize(totals);
  totals.resize(first + (layers_ + 1) * world.size() + 1);
  totals[first + layers_ * world.size() + world.rank()] =
      static_cast<double>(model_.store.device().pool().peak_bytes_in_use());
  for (int layer = 0; layer < layers_; ++layer) {
    const auto own_tokens = totals.begin() + kLoadStart + load_size() + layer * experts_;
    const std::vector<double> rows = model_.group.alone()
                                         ? std::vector(own_tokens, own_tokens + experts_)
                                         : model_.group.take_slot_rows(layer);
    totals[first + int64_t{layer} * world.size() + world.rank()] = sum_of(rows);
    for (int64_t slot = 0; slot < std::ssize(rows); ++slot) {
      if (model_.group.residency().is_resident(layer, slot)) totals.back() += rows[slot];
    }
  }
}

void StepTotals::report_load(std::span<const double> totals, StepReport& report) const {
  const int64_t ranks = model_.world().size();
  const auto chosen = totals.subspan(kLoadStart, load_size());
  const auto computed = totals.subspan(kLoadStart + load_size(), load_size());
  const auto by_rank = totals.subspan(kLoadStart + 2 * load_size());
  report.chosen.assign(chosen.begin(), chosen.end());
  if (sum_of(chosen) > 0) report.dropped = (sum_of(chosen) - sum_of(computed)) / sum_of(chosen);
  double ratios = 0;
  for (int64_t layer = 0; layer < layers_; ++layer) {
    const auto rows = computed.subspan(layer * experts_, experts_);
    report.expert_tokens.emplace_back(rows.begin(), rows.end());
    const auto loads = by_rank.subspan(layer * ranks, ranks);
    const double mean = sum_of(loads) / static_cast<double>(ranks);
    ratios += mean > 0 ? std::ranges::max(loads) / mean : 1;
  }
  if (layers_ > 0) report.rank_load = ratios / static_cast<double>(layers_);
  report.extras.emplace_back("peak_memory_bytes",
                             std::ranges::max(by_rank.subspan(layers_ * ranks, ranks)));
  if (model_.group.residency().offloads()) {
    report.extras.emplace_back("resident_rows", totals.back() / std::max(1.0, sum_of(computed)));
  }
}

StepReport StepTotals::reduce() const {
  std::vector<double> totals = totals_.to_host<double>();
  add_rank_loads(totals);
  model_.world().sum(totals, "the sum of a step's losses");
  StepReport report;
  for (size_t which = 0; which < kTerms; ++which) {
    const bool skipped = weights_[which] == 0 && (which == kDiversity || which == kRouterDiversity);
    if (skipped) continue;
    report.terms[which] = totals[which];
    if (weights_[which] != 0) report.loss += weights_[which] * totals[which];
  }
  report.grad_norm = std::sqrt(totals[kTerms]);
  report_load(totals, report);
  return report;
}

}  // namespace moiety
