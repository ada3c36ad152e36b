// `moiety train --ranks N`. mpirun answers Ctrl-C, a hang-up or a closed pipe by killing its ranks,
// so this process stands between it and the terminal, and asks the ranks to save instead.
#pragma once

#include <optional>
#include <string>
#include <vector>

namespace moiety {

// Runs this program with these arguments on `ranks` ranks of this host, and returns their exit
// status. MPI must not have been started.
int run_own_ranks(int ranks, const std::vector<std::string>& arguments);

// In one of those ranks: whether what it prints ends on a terminal. Empty in any other process.
std::optional<bool> own_ranks_write_to_terminal();

}  // namespace moiety
