// Working out which rows go to which rank.
#pragma once

#include "runtime/kernels/team.h"

namespace moiety::kernels {

// key = chunk · peers + the peer that holds the expert. One team for each token.
struct KeyByDestination {
  const int32_t* choices;
  const int32_t* peer_of;
  int32_t* keys;
  int32_t* expert_counts;  // for each chunk and expert
  int64_t chunk_tokens;
  int32_t peers, experts, k;
  bool once_per_peer;  // later choices for the same peer then get no key

  MOIETY_SHARED void operator()(const auto& team, int64_t token) const {
    const int32_t* chosen = choices + token * k;
    const auto chunk = static_cast<int32_t>(token / chunk_tokens);
    team.each_index(k, [&](int64_t j) {
      keys[token * k + j] = kNone;
      if (chosen[j] == kNone) return;
      increment(expert_counts + int64_t{chunk} * experts + chosen[j]);
      const int32_t peer = peer_of[chosen[j]];
      for (int64_t i = 0; once_per_peer && i < j; ++i) {
        if (chosen[i] != kNone && peer_of[chosen[i]] == peer) return;
      }
      keys[token * k + j] = chunk * peers + peer;
    });
  }
};

// Lists the slots, at its destination, of the experts that a sent row is for: `fan` is k if the
// row stands for all of its token's choices there, and 1 if for one. One team for each sent row.
struct ChooseSlots {
  const int32_t* choices;
  const int32_t* order;
  const int32_t* peer_of;
  const int32_t* slot_of;
  int32_t* slots;
  int32_t fan;

  MOIETY_SHARED void operator()(const auto& team, int64_t row) const {
    const int32_t peer = peer_of[choices[order[row]]];
    const int32_t* chosen = choices + (order[row] - order[row] % fan);
    team.each_index(fan, [&](int64_t j) {
      const bool there = chosen[j] != kNone && peer_of[chosen[j]] == peer;
      slots[row * fan + j] = there ? slot_of[chosen[j]] : kNone;
    });
  }
};

}  // namespace moiety::kernels
