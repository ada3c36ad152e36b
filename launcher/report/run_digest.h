#pragma once

#include "launcher/report/log_reader.h"
#include "launcher/report/series.h"

namespace moiety {

// What the page shows of a run's folder: {folder, status, settings, metrics, diagnostics, notes}.
// The notes say what could not be read. Only metrics.jsonl must be there.
PageData digest_run(const std::filesystem::path& source, StepRange steps);

// All of metrics.jsonl in a bounded size: {firstStep, lastStep, series, derived, load}. `series`
// has every key that is a number, and `derived` the running totals and what follows from the load.
PageData digest_metrics(LogReader& log);

// Evenly spaced lines of diagnostics.jsonl, with the first and the last: {groups, snapshots}.
// A group is a set of series, such as each layer's entropy. A few of the lines are also snapshots:
// {step, edges, histograms, attention, loadByModality}.
PageData digest_diagnostics(LogReader& log);

}  // namespace moiety
