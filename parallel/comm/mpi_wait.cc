#include "parallel/comm/mpi_wait.h"

#include <chrono>
#include <thread>

#include "absl/base/dynamic_annotations.h"

namespace moiety {

void wait_for_requests(std::span<MPI_Request> requests, const std::function<bool()>& busy) {
  using std::chrono::microseconds;
  using Clock = std::chrono::steady_clock;
  constexpr int kPollsInARow = 8;  // one poll moves only a few fragments of a message
  const Clock::time_point start = Clock::now();
  while (true) {
    for (int poll = 0; poll < kPollsInARow; ++poll) {
      int done = 0;
      // A poll also delivers other threads' messages, by locks that ThreadSanitizer cannot see.
      ABSL_ANNOTATE_IGNORE_READS_AND_WRITES_BEGIN();
      MPI_Testall(static_cast<int>(requests.size()), requests.data(), &done, MPI_STATUSES_IGNORE);
      ABSL_ANNOTATE_IGNORE_READS_AND_WRITES_END();
      if (done != 0) return;
    }
    const std::chrono::duration<double> waited = Clock::now() - start;
    if ((busy && busy()) || waited > microseconds(50'000)) {
      std::this_thread::sleep_for(microseconds(250));
    } else if (waited > microseconds(200)) {
      std::this_thread::sleep_for(microseconds(1));
    }
  }
}

}  // namespace moiety
