#include "launcher/bench/line_plot.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <set>

#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"

namespace moiety {
namespace {

constexpr double kPlotLeft = 80, kPlotRight = 610, kPlotTop = 70, kPlotBottom = 350;
constexpr std::array kCurveColours{"#0072b2", "#d55e00", "#009e73", "#cc79a7"};

std::string svg_text(double x, double y, const char* anchor, const std::string& words,
                     const std::string& attributes = "") {
  return absl::StrFormat("<text x='%.1f' y='%.1f' text-anchor='%s' %s>%s</text>\n", x, y, anchor,
                         attributes, absl::StrReplaceAll(words, {{"&", "&amp;"}, {"<", "&lt;"}}));
}

std::string svg_rule(double x1, double y1, double x2, double y2) {
  return absl::StrFormat("<path d='M%.1f %.1f L%.1f %.1f' stroke='#ddd'/>\n", x1, y1, x2, y2);
}

// 1, 2 or 5 times a power of ten, such that about five reach `highest`.
double tick_spacing(double highest) {
  const double power = std::pow(10, std::floor(std::log10(highest / 5)));
  for (const double factor : {1, 2, 5}) {
    if (5 * factor * power >= highest) return factor * power;
  }
  return 10 * power;
}

}  // namespace

std::string to_svg(const LinePlot& plot) {
  std::set<double> xs;
  double highest = 1e-9;
  for (const Curve& curve : plot.curves) {
    for (const auto& [x, y] : curve.points) {
      xs.insert(x);
      highest = std::max(highest, y);
    }
  }
  const double spacing = tick_spacing(highest);
  const int ticks = static_cast<int>(std::ceil(highest / spacing));
  const auto across = [&](double x) {
    const double range = std::log(*xs.rbegin() / *xs.begin());
    return std::lerp(kPlotLeft, kPlotRight, range > 0 ? std::log(x / *xs.begin()) / range : 0.5);
  };
  const auto up = [&](double y) { return std::lerp(kPlotBottom, kPlotTop, y / (ticks * spacing)); };

  std::string svg =
      "<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 640 400' font-family='sans-serif' "
      "font-size='12'>\n<rect width='640' height='400' fill='white'/>\n";
  svg += svg_text(320, 24, "middle", plot.title, "font-size='15'");
  svg += svg_text((kPlotLeft + kPlotRight) / 2, 390, "middle", plot.x_name);
  svg +=
      svg_text(-(kPlotTop + kPlotBottom) / 2, 16, "middle", plot.y_name, "transform='rotate(-90)'");
  for (int tick = 0; tick <= ticks; ++tick) {
    const double y = up(tick * spacing);
    svg += svg_rule(kPlotLeft, y, kPlotRight, y);
    svg += svg_text(kPlotLeft - 8, y + 4, "end", absl::StrFormat("%.8g", tick * spacing));
  }
  for (const double x : xs) {
    svg += svg_rule(across(x), kPlotTop, across(x), kPlotBottom);
    svg += svg_text(across(x), kPlotBottom + 18, "middle", absl::StrFormat("%.8g", x));
  }
  for (size_t index = 0; index < plot.curves.size(); ++index) {
    const Curve& curve = plot.curves[index];
    const char* colour = curve.dashed ? "#777" : kCurveColours[index % kCurveColours.size()];
    std::string corners;
    for (const auto& [x, y] : curve.points) {
      absl::StrAppendFormat(&corners, "%.1f,%.1f ", across(x), up(y));
      if (curve.dashed) continue;
      absl::StrAppendFormat(&svg, "<circle cx='%.1f' cy='%.1f' r='3.5' fill='%s'/>\n", across(x),
                            up(y), colour);
    }
    absl::StrAppendFormat(&svg,
                          "<polyline points='%s' fill='none' stroke='%s' stroke-width='2'%s/>\n",
                          corners, colour, curve.dashed ? " stroke-dasharray='5 4'" : "");
    svg += svg_text(kPlotLeft + 130 * static_cast<double>(index), 54, "start", curve.name,
                    absl::StrFormat("fill='%s' font-weight='bold'", colour));
  }
  return svg + "</svg>\n";
}

}  // namespace moiety
