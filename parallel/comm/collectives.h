// The collectives of training. Unlike NCCL's own, they take parts of any size, and sum in one
// order.
#pragma once

#include <utility>
#include <vector>

#include "parallel/comm/communicator.h"
#include "parallel/comm/mesh.h"

namespace moiety {

// A collective in flight, as in PyTorch. It holds its tensors until compute has waited for it,
// which happens when it ends, if not before.
class Work {
 public:
  Work(Communicator& communicator, EventPtr done, std::vector<Tensor> held)
      : communicator_(communicator),
        done_(std::move(done)),
        held_(std::move(held)),
        number_(communicator.started()) {}
  Work(Work&&) = default;
  ~Work() { wait(); }  // NOLINT(bugprone-exception-escape): a failed device ends the process anyway

  // Compute that is queued after this sees the result.
  void wait() {
    if (done_) communicator_.wait_once(std::exchange(done_, nullptr), number_);
    held_.clear();
  }

 private:
  Communicator& communicator_;
  EventPtr done_;  // null if there was nothing to send
  std::vector<Tensor> held_;
  int64_t number_;
};

// The rows of an all-to-all's input that go to one peer, and those of its output that come from it.
struct Split {
  int peer;
  Range sent, received;
};

// Each pair is an input and its output. All have the same splits.
Work all_to_all(Communicator& communicator, const char* name,
                const std::vector<std::pair<Tensor, Tensor>>& tensors,
                const std::vector<Split>& splits);

// A flat tensor that all of a group have, and one of them owns.
struct Owned {
  Tensor tensor;
  int owner;
  const ProcessGroup* group;
};

// Every rank gets the owners' values.
Work all_gather(Communicator& communicator, const char* name, const std::vector<Owned>& parts);

// Each owner gets its group's fp32 sum, added in rank order so that runs repeat bit for bit. The
// others are left with zeros. `workspace` may serve several calls, since they run in turn.
Work reduce_scatter(Communicator& communicator, const char* name, const std::vector<Owned>& parts,
                    const Tensor& workspace);
// [ranks, elements] of it for one part that this rank owns.
inline Shape reduce_scatter_workspace(int64_t elements, const ProcessGroup& group) {
  return {std::ssize(group), round_up(elements, 64)};
}

}  // namespace moiety
