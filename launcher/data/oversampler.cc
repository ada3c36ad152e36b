#include "launcher/data/oversampler.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>

#include "runtime/base/random.h"

namespace moiety {
namespace {

// Balancing moves weight among the labels, and none to or from the rows without one.
std::map<int32_t, double> label_weights(const config::Oversampling& settings,
                                        const std::vector<Oversampler::Row>& rows) {
  std::map<int32_t, double> weights;
  for (const Oversampler::Row& row : rows) {
    if (row.label >= 0) ++weights[row.label];
  }
  double before = 0;
  double after = 0;
  for (auto& [label, value] : weights) {
    const double count = value;
    value = std::pow(count, -settings.balance_labels());
    before += count;
    after += count * value;
  }
  for (auto& [label, value] : weights) value *= before / after;
  for (const auto& given : settings.labels()) weights[given.label()] *= given.weight();
  weights[-1] = 1;
  return weights;
}

}  // namespace

Oversampler::Oversampler(const config::Oversampling& settings, const std::vector<Row>& rows) {
  const std::map<int32_t, double> by_label = label_weights(settings, rows);
  std::vector<double> weights;
  for (const Row& row : rows) {
    weights.push_back(row.kind.weight_in(settings.modality()) * by_label.at(row.label));
  }
  if (std::ranges::count(weights, 1.0) == std::ssize(weights)) return;
  std::partial_sum(weights.begin(), weights.end(), std::back_inserter(ends_));
}

int64_t Oversampler::row_at(int64_t place, uint64_t pass_key) const {
  if (ends_.empty()) return place;
  // Evenly spaced points in (0, 1], from a random start.
  const double share = (static_cast<double>(place + 1) - random_fraction(~pass_key, 0)) /
                       static_cast<double>(ends_.size());
  return std::ranges::lower_bound(ends_, std::max(share, 1e-100) * ends_.back()) - ends_.begin();
}

}  // namespace moiety
