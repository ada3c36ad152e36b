#pragma once

#include <map>
#include <nlohmann/json.hpp>
#include <string>

#include "launcher/report/thinned.h"

namespace moiety {

// What the page's scripts are given.
using PageData = nlohmann::ordered_json;

// To six digits, which keeps the page small.
double rounded_for_page(double value);

// Named figures over the steps. A long series keeps the mean and the extremes of each bucket of
// steps, so that no spike is lost.
class SeriesSet {
 public:
  // Values that are not finite are gaps.
  void add(const std::string& name, int64_t step, double value);

  // By name, in the order of first appearance: {steps, means, last, least, leastStep}, and
  // {lows, highs} if it was thinned.
  PageData to_page() const;

 private:
  struct Bucket {
    double count, step_sum, sum, low, high;

    void merge(const Bucket& next);
  };
  struct Series {
    std::string name;
    Thinned<Bucket> buckets;
    double last, least;
    int64_t least_step;
  };

  std::vector<Series> all_;
  std::map<std::string, size_t> places_;
};

}  // namespace moiety
