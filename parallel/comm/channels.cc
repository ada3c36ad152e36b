#include "parallel/comm/channels.h"

#include <set>

#include "parallel/comm/two_level.h"

namespace moiety {

bool relays_tokens(const Mesh& mesh, int rank) {
  std::set<int> hosts;
  for (const int other : mesh.expert_parallel_group(rank)) hosts.insert(mesh.host_of(other));
  return hosts.size() > 1 && std::ssize(hosts) < mesh.ep_group_of(rank).size();
}

std::vector<LaneGroup> groups_of_passes(const Mesh& mesh, int rank) {
  if (mesh.ranks() == 1) return {};
  return {{Lane::kTokens, mesh.expert_parallel_group(rank)},
          {Lane::kHost, relays_tokens(mesh, rank) ? mesh.host_group(rank) : ProcessGroup{rank}},
          {Lane::kHost, mesh.context_parallel_group(rank)},
          {Lane::kPipeline, mesh.pipeline_group(rank)}};
}

// Experts that have not moved are held at the same place in each expert-parallel group.
std::vector<LaneGroup> groups_of_update(const Mesh& mesh, int rank) {
  if (mesh.ranks() == 1) return {};
  const ProcessGroup stage = mesh.data_parallel_group(mesh.stage_of(rank));
  const int64_t size = mesh.largest_ep_group();
  ProcessGroup alike = stage;
  std::erase_if(alike, [&](int other) {
    return mesh.stage_size() % size == 0 ? other % size != rank % size : other != rank;
  });
  std::vector<LaneGroup> groups;
  for (const ProcessGroup& group : {stage, alike}) {
    const Levels levels(mesh, group, rank);
    groups.insert(groups.end(), {{Lane::kWeights, levels.host}, {Lane::kWeights, levels.rail}});
  }
  return groups;
}

}  // namespace moiety
