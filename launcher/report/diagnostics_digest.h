#pragma once

#include "launcher/report/log_reader.h"
#include "launcher/report/series.h"

namespace moiety {

// Evenly spaced lines of diagnostics.jsonl, with the first and the last: {groups, snapshots}.
// A group is a set of series, such as each layer's entropy. A few of the lines are also snapshots:
// {step, edges, histograms, attention, loadByModality}.
PageData digest_diagnostics(LogReader& log);

}  // namespace moiety
