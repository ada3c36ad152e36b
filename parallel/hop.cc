#include "parallel/hop.h"

#include <algorithm>
#include <numeric>

#include "runtime/kernels/dispatch.h"

namespace moiety {
namespace {

int64_t index_in(const std::vector<int>& ranks, int rank) {
  return std::ranges::find(ranks, rank) - ranks.begin();
}

std::vector<int> whole_set(const Layout& layout, int rank) {
  std::vector<int> ranks(layout.set_of(rank).size());
  std::iota(ranks.begin(), ranks.end(), layout.set_of(rank).begin);
  return ranks;
}

}  // namespace

std::vector<int> set_ranks_on(const Layout& layout, int rank, int host) {
  std::vector<int> ranks = whole_set(layout, rank);
  std::erase_if(ranks, [&](int other) { return layout.host_of(other) != host; });
  return ranks;
}

Hop::Hop(Communicator& communicator, const Layout& layout, std::vector<int> peers, bool is_last,
         const std::function<int(int)>& next)
    : communicator_(communicator), peers_(std::move(peers)), is_last_(is_last) {
  const int rank = communicator.world().rank();
  slots_ = layout.slots_of(rank);
  first_own_destination_ = (rank - layout.set_of(rank).begin) * slots_;
  std::vector<int32_t> peer_of;
  for (const int holder : whole_set(layout, rank)) {
    peer_of.insert(peer_of.end(), slots_, static_cast<int32_t>(index_in(peers_, next(holder))));
  }
  peer_of_ = Tensor::from_host(communicator.device(), peer_of);
}

Hop Hop::direct(Communicator& communicator, const Layout& layout) {
  return {communicator, layout, whole_set(layout, communicator.world().rank()), true,
          std::identity()};
}

// Each rank sends to the one at its own place on the other host, which spreads the traffic over the
// network cards.
Hop Hop::between_hosts(Communicator& communicator, const Layout& layout) {
  const int rank = communicator.world().rank();
  const int64_t place = index_in(set_ranks_on(layout, rank, layout.host_of(rank)), rank);
  return {communicator, layout, whole_set(layout, rank), false, [&](int holder) {
            const std::vector<int> there = set_ranks_on(layout, rank, layout.host_of(holder));
            return there[place % there.size()];
          }};
}

Hop Hop::within_host(Communicator& communicator, const Layout& layout) {
  const int rank = communicator.world().rank();
  return {communicator, layout, set_ranks_on(layout, rank, layout.host_of(rank)), true,
          std::identity()};
}

// Returns one row for each peer: its `starts`, and then its `counts`.
std::vector<int32_t> Hop::share_counts(const Tensor& starts, const Tensor& counts) const {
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

RoutePlan Hop::plan(const Tensor& destinations, bool once_per_peer, int chunks) const {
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
  std::vector<int64_t> rank_rows(width / slots_);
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
    for (int32_t each = 0; each < width; ++each) rank_rows[each / slots_] += rows[each];
    chunk.slot_starts.push_back(0);
    for (int32_t slot = 0; slot < slots_; ++slot) {
      plan.slot_rows[slot] += rows[first_own_destination_ + slot];
      chunk.slot_starts.push_back(chunk.slot_starts.back() + rows[first_own_destination_ + slot]);
    }
  }
  plan.most_rows = std::ranges::max(rank_rows);

  const int32_t fan = once_per_peer ? k : 1;
  plan.addresses = keys.like({plan.chunks.back().sent.back().end, fan});
  stream.launch(
      plan.addresses.grid(),
      kernels::AddressRows{destinations.data<int32_t>(), plan.by_peer.order.data<int32_t>(),
                           peer_of_.data<int32_t>(), plan.addresses.data<int32_t>(), fan,
                           is_last_ ? slots_ : width});
  return plan;
}

}  // namespace moiety
