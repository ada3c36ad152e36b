#pragma once

#include "parallel/comm/collectives.h"
#include "parallel/experts/placement.h"
#include "runtime/ops/grouping.h"

namespace moiety {

// Where some tokens' rows go in one stage. Backward and recomputation reuse it.
struct RoutePlan {
  struct Chunk {
    // For each peer: rows of all that this rank sends, and rows of what arrives in this chunk.
    std::vector<Split> splits;
    std::vector<int32_t> slot_starts;  // where each local slot's rows will start, once grouped
  };

  ops::Grouping by_peer;  // the permutation: by chunk, and then by peer
  // int32 [sent rows, k or 1]: each row's slots at its peer or, if that relays it, its
  // destinations.
  Tensor addresses;
  std::vector<Chunk> chunks;
  std::vector<int64_t> slot_rows;  // that the peers have for each of this rank's slots
  // That any one rank would compute or relay, if every chunk were as full as the fullest.
  int64_t most_rows = 0;
};

// One all-to-all on the way to the destinations in an expert-parallel group, where slot s of its
// r-th rank is destination r · slots + s. As in DeepEP, a token crosses once to each peer however
// many of its experts lie behind that, and once to each host.
class AllToAllStage {
 public:
  // Straight to the expert's rank.
  static AllToAllStage direct(Communicator& communicator, const ExpertLayout& layout);
  // To one rank on the expert's host, and from there to the expert's rank.
  static AllToAllStage between_hosts(Communicator& communicator, const ExpertLayout& layout);
  static AllToAllStage within_host(Communicator& communicator, const ExpertLayout& layout);

  Communicator& communicator() const { return communicator_; }
  const ProcessGroup& peers() const { return peers_; }
  bool is_last() const { return relays_.empty(); }

  // `destinations` is int32 [tokens, k]. With `once_per_peer`, one row stands for all of a token's
  // choices by way of a peer. The peers all-gather their counts, for which the host waits once.
  RoutePlan plan(const Tensor& destinations, bool once_per_peer, int chunks) const;

 private:
  // `next` gives, for each rank of the group, the peer to which rows for it go.
  AllToAllStage(Communicator& communicator, const ExpertLayout& layout, ProcessGroup peers,
                const std::function<int(int)>& next);
  std::vector<int32_t> all_gather_counts(const Tensor& starts, const Tensor& counts) const;
  int64_t most_rows_through_a_rank(const std::function<const int32_t*(int64_t)>& counts_of) const;

  Communicator& communicator_;
  ProcessGroup peers_;
  std::vector<int32_t> relays_;  // between hosts: [senders, experts' ranks], as indices in `peers_`
  int32_t slots_;
  int64_t first_own_destination_;
  Tensor peer_of_;  // int32 [destinations]: an index in `peers_`
};

}  // namespace moiety
