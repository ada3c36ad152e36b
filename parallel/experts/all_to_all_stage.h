#pragma once

#include "parallel/comm/communicator.h"
#include "parallel/experts/placement.h"
#include "runtime/ops/grouping.h"

namespace moiety {

// Where some rows go on one hop, in chunks of tokens. Backward reuses it.
struct RoutePlan {
  struct Chunk {
    std::vector<Range> sent;           // for each peer, rows of all that this rank sends
    std::vector<Range> received;       // for each peer, rows of what arrives in this chunk
    std::vector<int32_t> slot_starts;  // where each local slot's rows will start, once grouped
  };

  ops::Grouping by_peer;
  Tensor addresses;  // int32, for each sent row: its slots after a last hop, else its destinations
  std::vector<Chunk> chunks;
  std::vector<int64_t> slot_rows;  // that the peers have for each of this rank's slots
  // That any one rank would compute or relay, if every chunk were as full as the fullest.
  int64_t most_rows = 0;
};

// One all-to-all on the way to the destinations in a set: slot s of its r-th rank is r · slots + s.
class AllToAllStage {
 public:
  // Straight to the expert's rank.
  static AllToAllStage direct(Communicator& communicator, const ExpertLayout& layout);
  // To one rank on the expert's host, and from there to the expert's rank.
  static AllToAllStage between_hosts(Communicator& communicator, const ExpertLayout& layout);
  static AllToAllStage within_host(Communicator& communicator, const ExpertLayout& layout);

  Communicator& communicator() const { return communicator_; }
  const std::vector<int>& peers() const { return peers_; }
  bool is_last() const { return relays_.empty(); }

  // `destinations` is int32 [tokens, k]. With `once_per_peer`, one row stands for all of a token's
  // choices by way of a peer. The peers trade counts, for which the host waits once.
  RoutePlan plan(const Tensor& destinations, bool once_per_peer, int chunks) const;

 private:
  // `next` gives, for each rank of the set, the peer to which rows for it go.
  AllToAllStage(Communicator& communicator, const ExpertLayout& layout, std::vector<int> peers,
                const std::function<int(int)>& next);

  std::vector<int32_t> share_counts(const Tensor& starts, const Tensor& counts) const;
  int64_t most_rows_through_a_rank(const std::function<const int32_t*(int64_t)>& counts_of) const;

  Communicator& communicator_;
  std::vector<int> peers_;
  std::vector<int32_t> relays_;  // between hosts: [senders, holders], as indices in `peers_`
  int32_t slots_;
  int64_t first_own_destination_;
  Tensor peer_of_;  // int32, for each destination: an index in `peers_`
};

// The ranks of `rank`'s set that are on `host`.
std::vector<int> ep_ranks_on(const ExpertLayout& layout, int rank, int host);

}  // namespace moiety
