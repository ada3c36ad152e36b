#include "launcher/diagnostics/histogram.h"

#include <algorithm>
#include <numeric>

namespace moiety {

Histogram::Histogram(const nlohmann::ordered_json& stored) {
  if (stored.is_null()) return;
  stored.at(0).get_to(bins_);
  stored.at(1).get_to(sum_);
  stored.at(2).get_to(squares_);
  stored.at(3).get_to(least_);
  stored.at(4).get_to(most_);
}

std::vector<double> Histogram::edges() {
  std::vector<double> edges(size_t{2} * kPowers);
  for (int power = 0; power < kPowers; ++power) {
    edges[kPowers + power] = std::ldexp(1, kLowestPower + power);
    edges[kPowers - 1 - power] = -edges[kPowers + power];
  }
  return edges;
}

void Histogram::add(std::span<const float> values) {
  for (const double value : values) {
    const int power = std::isfinite(value) ? std::ilogb(value) : kPowers;
    const int from_middle =
        std::clamp(power, kLowestPower - 1, kLowestPower + kPowers - 1) - (kLowestPower - 1);
    ++bins_[kPowers + (value < 0 ? -from_middle : from_middle)];
    sum_ += value;
    squares_ += value * value;
    least_ = std::min(least_, value);
    most_ = std::max(most_, value);
  }
}

int64_t Histogram::count() const { return std::reduce(bins_.begin(), bins_.end()); }

void Histogram::merge_into(nlohmann::ordered_json& stored) const {
  Histogram other(stored);
  std::ranges::transform(other.bins_, bins_, other.bins_.begin(), std::plus<>());
  stored = {other.bins_, other.sum_ + sum_, other.squares_ + squares_,
            std::min(other.least_, least_), std::max(other.most_, most_)};
}

nlohmann::ordered_json Histogram::figures() const {
  const double mean = sum_ / static_cast<double>(count());
  const double variance = squares_ / static_cast<double>(count()) - mean * mean;
  return {{"count", count()}, {"mean", mean}, {"deviation", std::sqrt(std::max(variance, 0.0))},
          {"min", least_},    {"max", most_}, {"histogram", bins_}};
}

}  // namespace moiety
