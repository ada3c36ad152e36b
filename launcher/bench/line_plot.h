#pragma once

#include <string>
#include <vector>

namespace moiety {

struct Curve {
  std::string name;
  std::vector<std::pair<double, double>> points;  // x is positive, and y is not negative
  bool dashed = false;
};

// The x axis is logarithmic, and the y axis starts at 0.
struct LinePlot {
  std::string title, x_name, y_name;
  std::vector<Curve> curves;  // at least one point among them
};

std::string to_svg(const LinePlot& plot);

}  // namespace moiety
