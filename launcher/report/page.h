#pragma once

#include "launcher/report/series.h"

namespace moiety {

// One HTML file that needs no other: the files in page/, and these digests of runs.
std::string report_page(const PageData& runs);

}  // namespace moiety
