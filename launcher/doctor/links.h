// Tests of the links between ranks. All ranks make each call together.
#pragma once

#include <vector>

#include "parallel/comm/communicator.h"

namespace moiety {

// The ranks whose message to this one arrived changed.
std::vector<int> garbled_senders(Communicator& link);

// The time in which every rank sends `bytes` to each other rank, as the slowest sees it.
double all_to_all_seconds(Communicator& link, int64_t bytes);

// What one rank sends in such an exchange, over its time.
inline double all_to_all_rate(const World& world, int64_t bytes, double seconds) {
  return static_cast<double>(bytes * (world.size() - 1)) / seconds;
}

struct PairRate {
  int partner;
  double bytes_per_s;  // in each direction
};

// Trades `bytes` with a few partners, near and far, one at a time.
std::vector<PairRate> pair_rates(Communicator& link, int64_t bytes);

// What a rank should send in all, to reach the rate of this device's links.
int64_t saturating_bytes(const Device& device);

}  // namespace moiety
