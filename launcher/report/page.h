#pragma once

#include "launcher/report/series.h"

namespace moiety {

// One HTML file that needs no other: the files in page/, and these digests of runs.
std::string report_page(const PageData& runs);

struct Curve {
  std::string name;
  std::vector<std::pair<double, double>> points;  // x is positive, and grows
  bool dashed = false;
};

// The same page with one chart. `across` and `up` name its axes.
std::string plot_page(const std::string& title, const std::string& across, const std::string& up,
                      const std::vector<Curve>& curves);

}  // namespace moiety
