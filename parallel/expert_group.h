#pragma once

#include "parallel/communicator.h"
#include "parallel/placement.h"
#include "runtime/ops/grouping.h"

namespace moiety {

// Where one micro-batch's rows go in one layer, in chunks of tokens. Backward reuses it.
struct RoutePlan {
  struct Chunk {
    std::vector<Range> sent;           // for each peer, rows of all that this rank sends
    std::vector<Range> received;       // for each peer, rows of what arrives in this chunk
    std::vector<int32_t> slot_starts;  // where each local expert's rows will start, once grouped
  };

  ops::Grouping by_destination;
  Tensor slots;  // int32: for each sent row, the slots that it is for at its destination
  std::vector<Chunk> chunks;
};

// This rank's set: the ranks that it trades tokens with.
class ExpertGroup {
 public:
  ExpertGroup(Communicator& communicator, Placement placement, int chunks);

  Communicator& communicator() const { return communicator_; }
  const Placement& placement() const { return placement_; }
  const std::vector<int>& peers() const { return placement_.peers_of(rank()); }
  const std::vector<int32_t>& local_experts() const { return placement_.experts_of(rank()); }

  // `choices` is int32 [tokens, k]. With `once_per_peer`, one row stands for all of a token's
  // choices at a peer. The peers trade counts, for which the host waits once.
  RoutePlan plan(const Tensor& choices, bool once_per_peer) const;

 private:
  int rank() const { return communicator_.world().rank(); }
  std::vector<int32_t> share_counts(const Tensor& starts, const Tensor& expert_counts) const;

  Communicator& communicator_;
  Placement placement_;
  int chunks_;
  Tensor peer_of_;  // int32, for each expert: its holder's index in peers()
  Tensor slot_of_;  // and its slot there
};

}  // namespace moiety
