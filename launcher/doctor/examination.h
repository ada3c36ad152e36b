// The work of `moiety doctor`.
#pragma once

#include "launcher/config/config.pb.h"
#include "launcher/doctor/table.h"
#include "parallel/comm/communicator.h"

namespace moiety {

// Tests every rank's device and links. All ranks call this together, and get the same findings.
Record examine(Communicator& link, const config::Run& run, DType precision);

// From the rows that `examine` gives under "ranks": a line for each rank that is much slower than
// the ranks like it, or that loaded other libraries than rank 0.
std::vector<std::string> odd_ranks(const Record& ranks);

std::string findings_as_text(const Record& findings);

}  // namespace moiety
