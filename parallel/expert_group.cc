#include "parallel/expert_group.h"

#include <algorithm>

#include "runtime/kernels/dispatch.h"

namespace moiety {
namespace {

int64_t index_in(const std::vector<int>& ranks, int rank) {
  return std::ranges::find(ranks, rank) - ranks.begin();
}

}  // namespace

ExpertGroup::ExpertGroup(Communicator& communicator, Placement placement, int chunks)
    : communicator_(communicator), placement_(std::move(placement)), chunks_(chunks) {
  std::vector<int32_t> peer_of;
  std::vector<int32_t> slot_of;
  for (int expert = 0; expert < placement_.experts(); ++expert) {
    const int holder = placement_.holder_for(rank(), expert);
    peer_of.push_back(static_cast<int32_t>(index_in(peers(), holder)));
    slot_of.push_back(placement_.slot_of(holder, expert));
  }
  peer_of_ = Tensor::from_host(communicator.device(), peer_of);
  slot_of_ = Tensor::from_host(communicator.device(), slot_of);
}

// Returns one row for each peer: its `starts`, and then its `expert_counts`.
std::vector<int32_t> ExpertGroup::share_counts(const Tensor& starts,
                                               const Tensor& expert_counts) const {
  const Tensor table = starts.like({std::ssize(peers()), starts.size() + expert_counts.size()});
  Exchange exchange{"the exchange of token counts"};
  for (int64_t index = 0; index < table.rows(); ++index) {
    const Tensor row = table.slice({index, index + 1});
    exchange.send(peers()[index], starts);
    exchange.send(peers()[index], expert_counts);
    exchange.receive(peers()[index], row.elements({0, starts.size()}));
    exchange.receive(peers()[index], row.elements({starts.size(), row.size()}));
  }
  communicator_.wait(communicator_.start(exchange));
  return table.to_host<int32_t>();
}

RoutePlan ExpertGroup::plan(const Tensor& choices, bool once_per_peer) const {
  Stream& stream = choices.device().compute();
  const auto peer_count = static_cast<int32_t>(peers().size());
  const int32_t experts = placement_.experts();
  const auto k = static_cast<int32_t>(choices.width());
  const Tensor keys = choices.like();
  const Tensor expert_counts = Tensor::zeros(choices.device(), DType::kI32, {chunks_, experts});
  stream.launch(choices.grid(),
                kernels::KeyByDestination{choices.data<int32_t>(), peer_of_.data<int32_t>(),
                                          keys.data<int32_t>(), expert_counts.data<int32_t>(),
                                          divide_up(choices.rows(), chunks_), peer_count, experts,
                                          k, once_per_peer});
  RoutePlan plan{ops::group_by(keys, int64_t{chunks_} * peer_count), {}, {}};

  const int64_t start_count = plan.by_destination.starts.size();
  const std::vector<int32_t> table = share_counts(plan.by_destination.starts, expert_counts);
  const auto row_of = [&](int64_t peer) {
    return &table[peer * (start_count + expert_counts.size())];
  };
  const int64_t self = index_in(peers(), rank());
  for (int64_t index = 0; index < chunks_; ++index) {
    const auto sent_by = [&](int64_t from, int64_t to) {
      const int32_t* starts = row_of(from) + index * peer_count + to;
      return Range{starts[0], starts[1]};
    };
    RoutePlan::Chunk& chunk = plan.chunks.emplace_back();
    int64_t arrived = 0;
    for (int64_t peer = 0; peer < peer_count; ++peer) {
      chunk.sent.push_back(sent_by(self, peer));
      chunk.received.push_back({arrived, arrived + sent_by(peer, self).size()});
      arrived = chunk.received.back().end;
    }
    chunk.slot_starts.push_back(0);
    for (const int32_t expert : local_experts()) {
      int32_t end = chunk.slot_starts.back();
      for (int64_t peer = 0; peer < peer_count; ++peer) {
        end += row_of(peer)[start_count + index * experts + expert];
      }
      chunk.slot_starts.push_back(end);
    }
  }

  const int32_t fan = once_per_peer ? k : 1;
  plan.slots = choices.like({plan.chunks.back().sent.back().end, fan});
  stream.launch(
      plan.slots.grid(),
      kernels::ChooseSlots{choices.data<int32_t>(), plan.by_destination.order.data<int32_t>(),
                           peer_of_.data<int32_t>(), slot_of_.data<int32_t>(),
                           plan.slots.data<int32_t>(), fan});
  return plan;
}

}  // namespace moiety
