#include "launcher/memory/open_layouts.h"

#include <algorithm>

#include "launcher/memory/axes.h"
#include "launcher/memory/memory_plan.h"
#include "model/config/attention.h"

namespace moiety {
namespace {

constexpr int kMostStages = 16;

// The setting's value if it has one, and otherwise the divisors of `whole` up to `most`.
std::vector<int> choices_for(int given, int whole, int64_t most) {
  if (given > 0) return {given};
  std::vector<int> divisors;
  for (int each = 1; each <= smaller(whole, most); ++each) {
    if (whole % each == 0) divisors.push_back(each);
  }
  return divisors;
}

}  // namespace

std::vector<int> open_contexts(const config::Run& run, const Resources& ranks) {
  return choices_for(run.parallel().context(), static_cast<int>(ranks.hosts.size()),
                     heads_of(run.model()).queries);
}

std::vector<config::Run> open_layouts(config::Run run, const Resources& ranks, int context) {
  const config::Parallel given = run.parallel();
  config::Parallel& settings = *run.mutable_parallel();
  const auto count = static_cast<int>(ranks.hosts.size());
  const auto on_host = static_cast<int>(std::ranges::count(ranks.hosts, ranks.hosts.front()));
  std::vector<config::Run> layouts;
  settings.set_context(context);
  for (const int stages : choices_for(given.pipeline(), count / context,
                                      std::min(kMostStages, most_chunks(run.model()) - 2))) {
    settings.set_pipeline(stages);
    if (!objection_to_axes(run, count).empty()) continue;
    const int largest = std::clamp(run.model().experts().count(), 1, count / stages);
    const std::set<int> groups =
        given.has_expert() || run.model().experts().count() <= 1
            ? std::set{given.expert()}
            : std::set{std::min(largest, on_host), std::min(largest, 4 * on_host), largest};
    for (const int group : groups) {
      settings.set_expert(group);
      for (const bool shards : {false, true}) {
        settings.set_shard_weights(shards);
        if (given.has_shard_weights() ? shards == given.shard_weights() : !shards || stages < count)
          layouts.push_back(run);
      }
    }
  }
  return layouts;
}

bool fits_in_some_layout(const config::Run& run, const Resources& ranks, Purpose purpose) {
  const auto fits = [&](const config::Run& tried) {
    return plan_memory(tried, ranks, purpose).fits();
  };
  if (fits(run)) return true;
  if (!purpose.trains()) return false;
  // No layout helps if all ranks together cannot hold the state.
  Resources one = ranks;
  one.hosts = {0};
  const MemoryUse whole = MemoryModel(run, one, purpose, {}, 0)
                              .use({{one.hosts, run.model().experts().count(), 0, 0}}, 1);
  if (whole.state() / real(std::ssize(ranks.hosts)) >
      real(ranks.host_bytes) + (ranks.gpu_capability > 0 ? real(ranks.device_bytes) : 0))
    return false;
  const std::vector<int> contexts = open_contexts(run, ranks);
  return std::ranges::any_of(std::set{contexts.front(), contexts.back()}, [&](int context) {
    return std::ranges::any_of(open_layouts(run, ranks, context), fits);
  });
}

}  // namespace moiety
