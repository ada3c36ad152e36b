#include "parallel/experts/all_to_all_stage.h"

#include <algorithm>
#include <numeric>

#include "runtime/kernels/dispatch.h"

namespace moiety {
namespace {

int64_t index_in(const std::vector<int>& ranks, int rank) {
  return std::ranges::find(ranks, rank) - ranks.begin();
}

std::vector<int> ep_ranks(const ExpertLayout& layout, int rank) {
  std::vector<int> ranks(layout.ep_group_of(rank).size());
  std::iota(ranks.begin(), ranks.end(), layout.ep_group_of(rank).begin);
  return ranks;
}

}  // namespace

std::vector<int> ep_ranks_on(const ExpertLayout& layout, int rank, int host) {
  std::vector<int> ranks = ep_ranks(layout, rank);
  std::erase_if(ranks, [&](int other) { return layout.host_of(other) != host; });
  return ranks;
}

AllToAllStage::AllToAllStage(Communicator& communicator, const ExpertLayout& layout,
                             std::vector<int> peers, const std::function<int(int)>& next)
    : communicator_(communicator), peers_(std::move(peers)) {
  const int rank = communicator.world().rank();
  slots_ = layout.slots_of(rank);
  first_own_destination_ = (rank - layout.ep_group_of(rank).begin) * slots_;
  std::vector<int32_t> peer_of;
  for (const int holder : ep_ranks(layout, rank)) {
    peer_of.insert(peer_of.end(), slots_, static_cast<int32_t>(index_in(peers_, next(holder))));
  }
  peer_of_ = Tensor::from_host(communicator.device(), peer_of);
}

AllToAllStage AllToAllStage::direct(Communicator& communicator, const ExpertLayout& layout) {
  return {communicator, layout, ep_ranks(layout, communicator.world().rank()), std::identity()};
}

// Each rank sends to the one at its own place on the other host, which spreads the traffic over the
// network cards.
AllToAllStage AllToAllStage::between_hosts(Communicator& communicator, const ExpertLayout& layout) {
  const int rank = communicator.world().rank();
  const std::vector<int> set = ep_ranks(layout, rank);
  std::vector<std::vector<int>> on_its_host;
  for (const int member : set)
    on_its_host.push_back(ep_ranks_on(layout, rank, layout.host_of(member)));
  std::vector<int32_t> relays;
  for (size_t sender = 0; sender < set.size(); ++sender) {
    const int64_t place = index_in(on_its_host[sender], set[sender]);
    for (const std::vector<int>& there : on_its_host)
      relays.push_back(there[place % there.size()] - set.front());
  }
  const auto own = relays.begin() + (rank - set.front()) * std::ssize(set);
  AllToAllStage stage(communicator, layout, set,
                      [&](int holder) { return set[own[holder - set.front()]]; });
  stage.relays_ = std::move(relays);
  return stage;
}

AllToAllStage AllToAllStage::within_host(Communicator& communicator, const ExpertLayout& layout) {
  const int rank = communicator.world().rank();
  return {communicator, layout, ep_ranks_on(layout, rank, layout.host_of(rank)), std::identity()};
}

// Returns one row for each peer: its `starts`, and then its `counts`.
std::vector<int32_t> AllToAllStage::share_counts(const Tensor& starts, const Tensor& counts) const {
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
  const int64_t holders = peer_of_.size() / slots_;
  std::vector<int64_t> computed(holders);
  std::vector<int64_t> relayed(holders);
  for (int64_t peer = 0; peer < std::ssize(peers_); ++peer) {
    const int32_t* counts = counts_of(peer);
    for (int64_t holder = 0; holder < holders; ++holder, counts += slots_) {
      const int64_t rows = std::reduce(counts, counts + slots_, int64_t{0});
      computed[holder] += rows;
      if (!is_last()) relayed[relays_[peer * holders + holder]] += rows;
    }
  }
  return larger(std::ranges::max(computed), std::ranges::max(relayed));
}

RoutePlan AllToAllStage::plan(const Tensor& destinations, bool once_per_peer, int chunks) const {
  Stream& stream = destinations.device().compute();
  const auto peer_count = static_cast<int32_t>(peers_.size());
  const auto width = static_cast<int32_t>(peer_of_.size());
  const auto k = static_cast<int32_t>(destinations.width());
  const Tensor keys = destinations.like();
  const Tensor counts = Tensor::zeros(keys.device(), DType::kI32, {chunks, width});
  stream.launch(
      keys.grid(),
      kernels::KeyByPeer{destinations.data<int32_t>(), peer_of_.data<int32_t>(),
                         keys.data<int32_t>(), counts.data<int32_t>(),
                         divide_up(keys.rows(), chunks), peer_count, width, k, once_per_peer});
  RoutePlan plan{ops::group_by(keys, int64_t{chunks} * peer_count), {}, {}, {}};

  const int64_t start_count = plan.by_peer.starts.size();
  const std::vector<int32_t> table = share_counts(plan.by_peer.starts, counts);
  const auto row_of = [&](int64_t peer) { return &table[peer * (start_count + counts.size())]; };
  const int64_t self = index_in(peers_, communicator_.world().rank());
  plan.slot_rows.resize(slots_);
  for (int64_t index = 0; index < chunks; ++index) {
    const auto sent_by = [&](int64_t from, int64_t to) {
      const int32_t* starts = row_of(from) + index * peer_count + to;
      return Range{starts[0], starts[1]};
    };
    RoutePlan::Chunk& chunk = plan.chunks.emplace_back();
    std::vector<int32_t> rows(width);
    int64_t arrived = 0;
    for (int64_t peer = 0; peer < peer_count; ++peer) {
      chunk.sent.push_back(sent_by(self, peer));
      chunk.received.push_back({arrived, arrived + sent_by(peer, self).size()});
      arrived = chunk.received.back().end;
      std::transform(rows.begin(), rows.end(), row_of(peer) + start_count + index * width,
                     rows.begin(), std::plus<>());
    }
    // A chunk has its part of the room.
    const auto counts_of = [&](int64_t peer) { return row_of(peer) + start_count + index * width; };
    plan.most_rows = larger(plan.most_rows, chunks * most_rows_through_a_rank(counts_of));
    chunk.slot_starts.push_back(0);
    for (int32_t slot = 0; slot < slots_; ++slot) {
      plan.slot_rows[slot] += rows[first_own_destination_ + slot];
      chunk.slot_starts.push_back(chunk.slot_starts.back() + rows[first_own_destination_ + slot]);
    }
  }

  const int32_t top_k = once_per_peer ? k : 1;
  plan.addresses = keys.like({plan.chunks.back().sent.back().end, top_k});
  stream.launch(
      plan.addresses.grid(),
      kernels::AddressRows{destinations.data<int32_t>(), plan.by_peer.order.data<int32_t>(),
                           peer_of_.data<int32_t>(), plan.addresses.data<int32_t>(), top_k,
                           is_last() ? slots_ : width});
  return plan;
}

}  // namespace moiety
