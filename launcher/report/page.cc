#include "launcher/report/page.h"

#include "absl/strings/str_replace.h"

namespace moiety {

std::string report_page(const PageData& runs) {
  constexpr const char* kPage =
#include "report_page.inc"
      ;
  const PageData data{{"version", MOIETY_VERSION}, {"runs", runs}};
  // Without a "<", no name can end the element that holds the data.
  const std::string text = absl::StrReplaceAll(
      data.dump(-1, ' ', false, PageData::error_handler_t::replace), {{"<", "\\u003c"}});
  return absl::StrReplaceAll(kPage, {{"\"THE DATA\"", text}});
}

}  // namespace moiety
