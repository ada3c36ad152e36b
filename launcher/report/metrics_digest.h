#pragma once

#include "launcher/report/log_reader.h"
#include "launcher/report/series.h"

namespace moiety {

// All of metrics.jsonl in a bounded size: {firstStep, lastStep, series, derived, load}. `series`
// has every key that is a number, and `derived` the running totals and what follows from the load.
PageData digest_metrics(LogReader& log);

}  // namespace moiety
