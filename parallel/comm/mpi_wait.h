#pragma once

#include <mpi.h>

#include <functional>
#include <span>

namespace moiety {

// Waits for requests without taking a core from compute. Open MPI only makes progress inside its
// calls, and its blocking calls spin, so this polls and sleeps: longer while `busy` says that
// there is work to hide behind. Only the watchdog ends a wait that is never answered.
void wait_for_requests(std::span<MPI_Request> requests,
                       const std::function<bool()>& busy = nullptr);

}  // namespace moiety
