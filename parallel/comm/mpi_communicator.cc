#include "parallel/comm/mpi_communicator.h"

#include <atomic>

#include "parallel/comm/mpi_wait.h"

namespace moiety {

void MpiCommunicator::post(Exchange messages) {
  cpu_.communication().enqueue([messages = std::move(messages), ranks = world().handle(),
                                &compute = cpu_.compute()] {
    constexpr int64_t kLargestPart = 1 << 30;  // MPI counts in int
    std::vector<MPI_Request> requests;
    const auto post_all = [&](const std::vector<PeerMessage>& list, auto call) {
      for (const PeerMessage& message : list) {
        for (int64_t first = 0; first < message.bytes; first += kLargestPart) {
          call(message.data + first, static_cast<int>(smaller(kLargestPart, message.bytes - first)),
               MPI_BYTE, message.peer, 0, ranks, &requests.emplace_back());
        }
      }
    };
    post_all(messages.receives, MPI_Irecv);
    post_all(messages.sends, MPI_Isend);
    wait_for_requests(requests, [&] { return compute.busy(); });
  });
}

Communicator::Mark MpiCommunicator::mark(const char* /*exchange*/) {
  auto reached = std::make_shared<std::atomic<bool>>(false);
  cpu_.communication().enqueue([reached] { *reached = true; });
  return [reached] { return reached->load(); };
}

}  // namespace moiety
