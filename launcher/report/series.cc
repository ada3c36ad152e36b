#include "launcher/report/series.h"

#include <cmath>

#include "absl/strings/str_cat.h"
#include "runtime/base/error.h"

namespace moiety {
namespace {

constexpr size_t kMostPoints = 2048;
constexpr size_t kMostSeries = 4096;

}  // namespace

double rounded_for_page(double value) { return std::strtod(absl::StrCat(value).c_str(), nullptr); }

void SeriesSet::Bucket::merge(const Bucket& next) {
  count += next.count;
  step_sum += next.step_sum;
  sum += next.sum;
  low = std::min(low, next.low);
  high = std::max(high, next.high);
}

void SeriesSet::add(const std::string& name, int64_t step, double value) {
  if (!std::isfinite(value)) return;
  const auto [place, is_new] = places_.try_emplace(name, all_.size());
  if (is_new) all_.push_back({name, Thinned<Bucket>(kMostPoints), value, value, step});
  if (all_.size() > kMostSeries) refuse("a log has over ", kMostSeries, " different keys");
  Series& series = all_[place->second];
  series.buckets.add({.count = 1,
                      .step_sum = static_cast<double>(step),
                      .sum = value,
                      .low = value,
                      .high = value});
  series.last = value;
  if (value < series.least) {
    series.least = value;
    series.least_step = step;
  }
}

PageData SeriesSet::to_page() const {
  PageData page = PageData::object();
  for (const Series& series : all_) {
    std::vector<double> steps, means, lows, highs;
    for (const Bucket& bucket : series.buckets.parts()) {
      steps.push_back(std::round(2 * bucket.step_sum / bucket.count) / 2);
      means.push_back(rounded_for_page(bucket.sum / bucket.count));
      lows.push_back(rounded_for_page(bucket.low));
      highs.push_back(rounded_for_page(bucket.high));
    }
    PageData& entry = page[series.name] = {{"steps", steps},
                                           {"means", means},
                                           {"last", series.last},
                                           {"least", series.least},
                                           {"leastStep", series.least_step}};
    if (series.buckets.width() > 1) entry.update({{"lows", lows}, {"highs", highs}});
  }
  return page;
}

}  // namespace moiety
