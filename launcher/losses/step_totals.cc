#include "launcher/losses/step_totals.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace moiety {
namespace {

double sum_of(std::span<const double> values) { return std::reduce(values.begin(), values.end()); }

}  // namespace

StepCounts count_step(const std::vector<Batch>& micro_batches, const World& world) {
  std::array<double, 6> counts{};
  auto& [tokens, sequences, targets, labels, actions, pairs] = counts;
  for (const Batch& batch : micro_batches) {
    tokens += static_cast<double>(batch.tokens.size());
    sequences += static_cast<double>(batch.lengths.size());
    targets += static_cast<double>(batch.target_count());
    pairs += static_cast<double>(Decoder::pairs_in(batch).size());
    for (const Example& example : batch.examples) {
      labels += example.label >= 0 ? 1 : 0;
      actions += example.action.empty() ? 0 : 1;
    }
  }
  world.sum(counts, "the count of a step's tokens");
  return {tokens, sequences, targets, labels, actions, pairs};
}

StepTotals::StepTotals(const config::Run& run, LocalModel& model, const StepCounts& counts,
                       const TermValues& weights)
    : run_(run),
      model_(model),
      counts_(counts),
      weights_(weights),
      layers_(moe_layer_count(run.model())),
      experts_(run.model().experts().count()),
      load_start_(kTerms + 1 + run.optimizer().groups_size()),
      totals_(Tensor::zeros(model.store.device(), DType::kF64, {load_start_ + 2 * load_size()})) {
  const auto load = [&](int64_t first) {
    return totals_.slice({first, first + load_size()}).reshaped({layers_, experts_});
  };
  routers_ = {{term(kBalance), term(kImportance), term(kZ)},
              term(kDiversity),
              term(kRouterDiversity),
              load(load_start_),
              load(load_start_ + load_size())};
  if (run.loss().balance_scope() == config::Loss::SEQUENCE || layers_ == 0) return;
  routers_.pooled = wide_balance_.emplace(run, model, counts.tokens, weights[kBalance]).tensors();
  routers_.router.balance.weight = 0;
}

double StepTotals::divisor(Term which) const {
  if (which == kLanguage) return counts_.targets;
  if (which == kClassifierTerm) return counts_.labels;
  if (which == kActionTerm) return counts_.actions;
  if (which == kContrastiveTerm) return 1;  // its ranks add shares of a mean
  return counts_.sequences * static_cast<double>(layers_);
}

bool StepTotals::computes(Term which) const {
  const config::OutputHeads& heads = run_.model().heads();
  if (which == kLanguage) return heads.language();
  if (which == kClassifierTerm) return heads.classes() > 0 && counts_.labels > 0;
  if (which == kActionTerm) return heads.actions() > 0 && counts_.actions > 0;
  if (which == kDiversity || which == kRouterDiversity) return weights_[which] != 0;
  return which != kContrastiveTerm || (weights_[which] != 0 && counts_.pairs > 0);
}

LossTerm StepTotals::term(Term which) const {
  return {totals_.slice({which, which + 1}), 1 / std::max(1.0, divisor(which)),
          static_cast<float>(weights_[which]), static_cast<float>(run_.loss().label_smoothing())};
}

Objective StepTotals::objective() const {
  const auto task = [&](Term which) { return computes(which) ? term(which) : LossTerm(); };
  return {.language = task(kLanguage),
          .classifier = task(kClassifierTerm),
          .action = task(kActionTerm),
          .contrastive = task(kContrastiveTerm),
          .routers = &routers_};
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
    const auto own_tokens = totals.begin() + load_start_ + load_size() + layer * experts_;
    const std::vector<double> rows = model_.group.alone()
                                         ? std::vector(own_tokens, own_tokens + experts_)
                                         : model_.group.take_slot_rows(layer);
    totals[first + int64_t{layer} * world.size() + world.rank()] = sum_of(rows);
    for (int64_t slot = 0; slot < std::ssize(rows); ++slot) {
      if (model_.group.offload().is_resident(layer, slot)) totals.back() += rows[slot];
    }
  }
}

void StepTotals::report_load(std::span<const double> totals, StepReport& report) const {
  const int64_t ranks = model_.world().size();
  const auto chosen = totals.subspan(load_start_, load_size());
  const auto computed = totals.subspan(load_start_ + load_size(), load_size());
  const auto by_rank = totals.subspan(load_start_ + 2 * load_size());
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
  if (model_.group.offload().offloads()) {
    report.extras.emplace_back("resident_rows", totals.back() / std::max(1.0, sum_of(computed)));
  }
}

StepReport StepTotals::reduce() const {
  std::vector<double> totals = totals_.to_host<double>();
  if (wide_balance_) totals[kBalance] = wide_balance_->loss();
  add_rank_loads(totals);
  model_.world().sum(totals, "the sum of a step's losses");
  StepReport report;
  report.tokens = static_cast<int64_t>(counts_.tokens);
  for (size_t which = 0; which < kTerms; ++which) {
    if (!computes(static_cast<Term>(which))) continue;
    report.terms[which] = totals[which];
    if (weights_[which] != 0) report.loss += weights_[which] * totals[which];
  }
  for (const Term head : {kLanguage, kClassifierTerm, kActionTerm, kContrastiveTerm}) {
    if (computes(head) && weights_[head] != 0 && divisor(head) > 0) report.has_targets = true;
  }
  report.squared_norms.assign(totals.begin() + kTerms, totals.begin() + load_start_);
  report.grad_norm = std::sqrt(sum_of(report.squared_norms));
  report_load(totals, report);
  return report;
}

}  // namespace moiety
