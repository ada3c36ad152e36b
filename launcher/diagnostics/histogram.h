#pragma once

#include <array>
#include <cmath>
#include <nlohmann/json.hpp>
#include <span>
#include <vector>

namespace moiety {

// Counts values by sign and power of two. The edges are fixed, so that histograms of any ranks,
// steps and runs can be added or compared.
class Histogram {
 public:
  Histogram() = default;
  // From what `merge_into` wrote.
  explicit Histogram(const nlohmann::ordered_json& stored);

  // Bin i lies between edges i - 1 and i. The first and the last are open.
  static std::vector<double> edges();

  void add(std::span<const float> values);
  bool empty() const { return count() == 0; }
  // `stored` may be null.
  void merge_into(nlohmann::ordered_json& stored) const;
  nlohmann::ordered_json figures() const;

 private:
  static constexpr int kLowestPower = -10;
  static constexpr int kPowers = 24;

  int64_t count() const;

  std::array<int64_t, 2 * kPowers + 1> bins_{};
  double sum_ = 0, squares_ = 0, least_ = HUGE_VAL, most_ = -HUGE_VAL;
};

}  // namespace moiety
