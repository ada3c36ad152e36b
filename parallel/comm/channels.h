// The groups in which a rank exchanges much. NCCL gets a communicator for each.
#pragma once

#include "parallel/comm/communicator.h"

namespace moiety {

struct LaneGroup {
  Lane lane;
  ProcessGroup group;  // only the rank itself, where it has none

  auto operator<=>(const LaneGroup&) const = default;
};

// Relaying saves traffic if the rank's expert-parallel group spans hosts, and some host has several
// of its ranks.
bool relays_tokens(const Mesh& mesh, int rank);

// Both lists are as long on every rank.
std::vector<LaneGroup> groups_of_passes(const Mesh& mesh, int rank);
std::vector<LaneGroup> groups_of_update(const Mesh& mesh, int rank);

}  // namespace moiety
