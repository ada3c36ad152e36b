#include "launcher/doctor/links.h"

#include <algorithm>
#include <set>

#include "launcher/doctor/table.h"
#include "runtime/base/random.h"
#include "runtime/base/stopwatch.h"

namespace moiety {
namespace {

// Row i of each tensor is for peers[i].
Exchange rows_between(const std::vector<int>& peers, const Tensor& sent, const Tensor& received) {
  Exchange messages{"a test of the links"};
  for (int64_t row = 0; row < std::ssize(peers); ++row) {
    messages.send(peers[row], sent.slice({row, row + 1}));
    messages.receive(peers[row], received.slice({row, row + 1}));
  }
  return messages;
}

std::vector<int> other_ranks(const World& world) {
  std::vector<int> others;
  for (int rank = 0; rank < world.size(); ++rank) {
    if (rank != world.rank()) others.push_back(rank);
  }
  return others;
}

// The median of a few rounds, after one in which the ranks connect.
double exchange_seconds(Communicator& link, const std::vector<int>& peers, int64_t bytes) {
  constexpr int kRounds = 5;
  // Enough in a row that the ranks' starting apart does not count.
  const int64_t in_a_row =
      std::clamp<int64_t>(saturating_bytes(link.device()) / (bytes * link.world().size()), 2, 20);
  const Shape shape{std::ssize(peers), divide_up(bytes, size_of(DType::kI32))};
  const Tensor sent = Tensor::zeros(link.device(), DType::kI32, shape);
  const Tensor received = sent.like();
  const Exchange messages = rows_between(peers, sent, received);
  std::vector<double> seconds;
  for (int round = 0; round <= kRounds; ++round) {
    link.world().minimum(0, messages.name);
    const Stopwatch stopwatch;
    EventPtr done;
    for (int64_t i = 0; i < in_a_row; ++i) done = link.start(messages);
    link.wait(done);
    link.synchronize();
    if (round > 0) seconds.push_back(stopwatch.seconds() / static_cast<double>(in_a_row));
  }
  return median_of(seconds);
}

}  // namespace

std::vector<int> garbled_senders(Communicator& link) {
  constexpr int64_t kWords = 1 << 14;
  const int own = link.world().rank();
  const std::vector<int> peers = other_ranks(link.world());
  if (peers.empty()) return {};
  const auto pattern = [&](bool outgoing) {
    std::vector<int32_t> words;
    for (const int peer : peers) {
      const uint64_t key = outgoing ? random_bits(own, peer) : random_bits(peer, own);
      for (int64_t i = 0; i < kWords; ++i) {
        words.push_back(static_cast<int32_t>(random_bits(key, i)));
      }
    }
    return words;
  };
  const Shape shape{std::ssize(peers), kWords};
  const Tensor sent = Tensor::from_host(link.device(), pattern(true)).reshaped(shape);
  const Tensor received = Tensor::zeros(link.device(), DType::kI32, shape);
  link.wait(link.start(rows_between(peers, sent, received)));

  const std::vector<int32_t> arrived = received.to_host<int32_t>();
  const std::vector<int32_t> expected = pattern(false);
  std::vector<int> garbled;
  for (int64_t row = 0; row < std::ssize(peers); ++row) {
    const auto first = arrived.begin() + row * kWords;
    if (!std::equal(first, first + kWords, expected.begin() + row * kWords)) {
      garbled.push_back(peers[row]);
    }
  }
  return garbled;
}

double all_to_all_seconds(Communicator& link, int64_t bytes) {
  const double own = exchange_seconds(link, other_ranks(link.world()), bytes);
  const int64_t longest_ns =
      -link.world().minimum(-static_cast<int64_t>(own * 1e9), "a test of the links");
  return static_cast<double>(longest_ns) / 1e9;
}

std::vector<PairRate> pair_rates(Communicator& link, int64_t bytes) {
  const World& world = link.world();
  // Flipping the same bits of every rank's number pairs them off. With two partners at each
  // distance, a sound rank has a sound partner there even if one rank is slow.
  std::set<int> flips;
  for (int bit = 1; bit < world.size(); bit *= 2) flips.insert({bit, bit | 1});
  std::vector<PairRate> rates;
  for (const int flip : flips) {
    const int partner = world.rank() ^ flip;
    const bool paired = partner < world.size();
    const double seconds =
        exchange_seconds(link, paired ? std::vector{partner} : std::vector<int>(), bytes);
    if (paired) rates.push_back({partner, static_cast<double>(bytes) / seconds});
  }
  return rates;
}

int64_t saturating_bytes(const Device& device) {
  return device.tiling().small_tasks ? 4 << 20 : 256 << 20;
}

}  // namespace moiety
