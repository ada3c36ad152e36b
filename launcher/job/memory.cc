#include "launcher/job/memory.h"

#include <algorithm>

#include "launcher/job/resources.h"

namespace moiety {
namespace {

std::vector<int> hosts_of(const World& world, const config::Parallel& settings) {
  if (settings.has_ranks_per_host())
    return hosts_in_blocks(world.size(), settings.ranks_per_host());
  const std::vector<std::string> names = world.gather_to_all(host_name(), "planning memory");
  std::map<std::string, int> numbers;
  std::vector<int> hosts;
  for (const std::string& name : names) {
    hosts.push_back(numbers.emplace(name, numbers.size()).first->second);
  }
  return hosts;
}

}  // namespace

Resources survey_resources(const config::Run& run, const Backend& backend) {
  const World& world = backend.communicator->world();
  Device& device = *backend.device;
  const bool stated = run.memory().has_budget_gib();
  if (stated) device.pool().set_limit(backend.memory_budget);
  return {hosts_of(world, run.parallel()),
          backend.precision,
          world.minimum(backend.memory_budget, "planning memory"),
          device.tiling(),
          static_cast<int>(-world.minimum(-device.compute().workers(), "planning memory")),
          stated || !backend.uses_host_memory};
}

Allotment allot_or_refuse(const config::Run& run, const World& world, const Resources& resources,
                          bool training) {
  Allotment allotment = allot(run, resources, training);
  world.together("planning memory", [&] {
    const auto budget = static_cast<double>(resources.budget);
    if (allotment.memory.state() > budget) {
      refuse("the model needs ", in_gib(allotment.memory.state()),
             " on a rank before any activations, but a rank has ", in_gib(budget),
             " to use. Use more ranks, a larger parallel.expert or a smaller model; moiety plan "
             "shows what fits");
    }
    const int64_t choices = int64_t{run.data().sequence_length()} * run.model().router().top_k();
    if (choices * allotment.layout.set_of(world.rank()).size() > INT32_MAX / 2) {
      refuse("data.sequence_length is too long for so many choices and ranks");
    }
  });
  return allotment;
}

}  // namespace moiety
