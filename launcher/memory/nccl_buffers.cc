#include "launcher/memory/nccl_buffers.h"

#include <set>

#include "parallel/comm/channels.h"
#include "parallel/comm/nccl_channels.h"

namespace moiety {

int64_t nccl_buffer_bytes(const config::Run& run, const Mesh& mesh, bool trains) {
  // For each channel to a peer on the host: 10 MiB to receive, and 2 to send. Peers on other hosts
  // share about as much.
  constexpr int64_t kConnection = int64_t{12} << 20;
  constexpr int kUsualChannels = 32;
  const int multiprocessors = nccl_multiprocessors(run);
  std::vector<LaneGroup> all = groups_of_passes(mesh, 0);
  if (trains) std::ranges::move(groups_of_update(mesh, 0), std::back_inserter(all));
  int64_t bytes = 0;
  for (const auto& [lane, group] : std::set(all.begin(), all.end())) {
    // The whole job's communicator is among what the libraries are left.
    if (group.size() == 1 || (lane == Lane::kTokens && std::ssize(group) == mesh.ranks())) continue;
    const auto is_near = [&](int rank) { return mesh.host_of(rank) == mesh.host_of(0); };
    const int channels =
        multiprocessors > 0 ? nccl_channels(lane, multiprocessors) : kUsualChannels;
    bytes += std::ranges::count_if(group, is_near) * channels * kConnection;
  }
  return bytes;
}

}  // namespace moiety
