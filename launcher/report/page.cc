#include "launcher/report/page.h"

#include "absl/strings/str_replace.h"

namespace moiety {

namespace {

std::string page_with(const PageData& runs, const PageData& plot) {
  constexpr const char* kPage =
#include "report_page.inc"
      ;
  const PageData data{{"version", MOIETY_VERSION}, {"runs", runs}, {"plot", plot}};
  // Without a "<", no name can end the element that holds the data.
  const std::string text = absl::StrReplaceAll(
      data.dump(-1, ' ', false, PageData::error_handler_t::replace), {{"<", "\\u003c"}});
  return absl::StrReplaceAll(kPage, {{"\"THE DATA\"", text}});
}

}  // namespace

std::string report_page(const PageData& runs) { return page_with(runs, nullptr); }

std::string plot_page(const std::string& title, const std::string& across, const std::string& up,
                      const std::vector<Curve>& curves) {
  PageData plot{{"title", title}, {"across", across}, {"up", up}};
  for (const auto& [name, points, dashed] : curves)
    plot["curves"].push_back({{"name", name}, {"points", points}, {"dashed", dashed}});
  return page_with(PageData::array(), plot);
}

}  // namespace moiety
