#include "parallel/experts/all_to_all_stage.h"

#include <algorithm>
#include <numeric>

#include "runtime/kernels/dispatch.h"

namespace moiety {

AllToAllStage::AllToAllStage(Communicator& communicator, const ExpertLayout& layout,
                             ProcessGroup peers, const std::function<int(int)>& next)
    : communicator_(communicator), peers_(std::move(peers)) {
  const int rank = communicator.world().rank();
  slots_ = layout.slots_of(rank);
  first_own_destination_ = (rank - layout.ep_group_of(rank).begin) * slots_;
  std::vector<int32_t> peer_of;
  for (const int target : layout.expert_parallel_group(rank)) {
    peer_of.insert(peer_of.end(), slots_, static_cast<int32_t>(rank_in(peers_, next(target))));
  }
  peer_of_ = Tensor::from_host(communicator.device(), peer_of);
}

AllToAllStage AllToAllStage::direct(Communicator& communicator, const ExpertLayout& layout) {
  return {communicator, layout, layout.expert_parallel_group(communicator.world().rank()),
          std::identity()};
}

// Each rank sends to the one with its own local rank on the other host, which spreads the traffic
// over the network cards.
AllToAllStage AllToAllStage::between_hosts(Communicator& communicator, const ExpertLayout& layout) {
  const int rank = communicator.world().rank();
  const ProcessGroup group = layout.expert_parallel_group(rank);
  std::vector<ProcessGroup> on_its_host;
  for (const int member : group) on_its_host.push_back(layout.host_group(member));
  std::vector<int32_t> relays;
  for (size_t sender = 0; sender < group.size(); ++sender) {
    const int64_t local_rank = rank_in(on_its_host[sender], group[sender]);
    for (const ProcessGroup& there : on_its_host)
      relays.push_back(there[local_rank % there.size()] - group.front());
  }
  const auto own = relays.begin() + (rank - group.front()) * std::ssize(group);
  AllToAllStage stage(communicator, layout, group,
                      [&](int target) { return group[own[target - group.front()]]; });
  stage.relays_ = std::move(relays);
  return stage;
}

AllToAllStage AllToAllStage::within_host(Communicator& communicator, const ExpertLayout& layout) {
  return {communicator, layout, layout.host_group(communicator.world().rank()), std::identity()};
}

// Returns one row for each peer: its `starts`, and then its `counts`.
std::vector<int32_t> AllToAllStage::all_gather_counts(const Tensor& starts,
                                                      const Tensor& counts) const {
  const Tensor table = starts.like({std::ssize(peers_), starts.size() + counts.size()});
  Exchange exchange{"the exchange of token counts"};
  for (int64_t index = 0; index < table.rows(); ++index) {
    const Tensor row = table.slice({index, index + 1});
    exchange.send(peers_[index], starts);
    exchange.send(peers_[index], counts);
    exchange.receive(peers_[index], row.elements({0, starts.size()}));
    exchange.receive(peers_[index], row.elements({starts.size(), row.size()}));
  }
  communicator_.wait(communicator_.start(exchange));
  return table.to_host<int32_t>();
}

// `counts_of` gives a peer's choices for each destination.
int64_t AllToAllStage::most_rows_through_a_rank(
    const std::function<const int32_t*(int64_t)>& counts_of) const {
  const int64_t targets = peer_of_.size() / slots_;
  std::vector<int64_t> computed(targets);
  std::vector<int64_t> relayed(targets);
  for (int64_t peer = 0; peer < std::ssize(peers_); ++peer) {
    const int32_t* counts = counts_of(peer);
    for (int64_t target = 0; target < targets; ++target, counts += slots_) {
      const int64_t rows = std::reduce(counts, counts + slots_, int64_t{0});
      computed[target] += rows;
      if (!is_last()) relayed[relays_[peer * targets + target]] += rows;
    }
  }
  return larger(std::ranges::max(computed), std::ranges::max(relayed));
}

RoutePlan AllToAllStage::plan(const Tensor& destinations, bool once_per_peer, int chunks) const {
  Stream& stream = destinations.device().compute();
  const auto peer_count = static_cast<int32_t>(peers_.size());
  const auto width = static_cast<int32_t>(peer_of_.size());
  const auto k = static_cast<int32_t>(destinations.width());
  // On the device: give each choice the key (chunk, peer), or none if an earlier choice of its
  // token already goes there, and count all choices in [chunks, destinations]. Sorting by key
  // permutes.
  const Tensor keys = destinations.like();
  const Tensor counts = Tensor::zeros(keys.device(), DType::kI32, {chunks, width});
  stream.launch(
      keys.grid(),
      kernels::KeyByPeer{destinations.data<int32_t>(), peer_of_.data<int32_t>(),
                         keys.data<int32_t>(), counts.data<int32_t>(),
                         divide_up(keys.rows(), chunks), peer_count, width, k, once_per_peer});
  RoutePlan plan{ops::group_by(keys, int64_t{chunks} * peer_count), {}, {}, {}};

  // On the host: every peer's two tables say what it sends here, and how full any rank will be.
  const int64_t start_count = plan.by_peer.starts.size();
  const std::vector<int32_t> table = all_gather_counts(plan.by_peer.starts, counts);
  const auto row_of = [&](int64_t peer) { return &table[peer * (start_count + counts.size())]; };
  const int64_t self = rank_in(peers_, communicator_.world().rank());
  plan.slot_rows.resize(slots_);
  for (int64_t index = 0; index < chunks; ++index) {
    const auto sent_by = [&](int64_t from, int64_t to) {
      const int32_t* starts = row_of(from) + index * peer_count + to;
      return Range{starts[0], starts[1]};
    };
    const auto counts_of = [&](int64_t peer) { return row_of(peer) + start_count + index * width; };
    RoutePlan::Chunk& chunk = plan.chunks.emplace_back();
    chunk.slot_starts.resize(slots_ + 1);
    Range received;
    for (int64_t peer = 0; peer < peer_count; ++peer) {
      received = {received.end, received.end + sent_by(peer, self).size()};
      chunk.splits.push_back({peers_[peer], sent_by(self, peer), received});
      for (int32_t slot = 0; slot < slots_; ++slot) {
        const int32_t rows = counts_of(peer)[first_own_destination_ + slot];
        plan.slot_rows[slot] += rows;
        chunk.slot_starts[slot + 1] += rows;
      }
    }
    std::partial_sum(chunk.slot_starts.begin(), chunk.slot_starts.end(), chunk.slot_starts.begin());
    // A chunk has only its share of the memory.
    plan.most_rows = larger(plan.most_rows, chunks * most_rows_through_a_rank(counts_of));
  }

  // On the device again: each sent row takes along where its choices go after that peer.
  const int32_t top_k = once_per_peer ? k : 1;
  plan.addresses = keys.like({plan.chunks.back().splits.back().sent.end, top_k});
  stream.launch(
      plan.addresses.grid(),
      kernels::AddressRows{destinations.data<int32_t>(), plan.by_peer.order.data<int32_t>(),
                           peer_of_.data<int32_t>(), plan.addresses.data<int32_t>(), top_k,
                           is_last() ? slots_ : width});
  return plan;
}

}  // namespace moiety
