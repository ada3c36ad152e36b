#include "launcher/plan/layouts.h"

#include <algorithm>
#include <set>
#include <tuple>

#include "absl/strings/str_join.h"
#include "launcher/memory/open_layouts.h"

namespace moiety {
namespace {

constexpr size_t kOtherLayouts = 3;  // that `plan` shows
// A predicted gain below this may be the prediction's own error.
constexpr double kSureGain = 1.2;

bool is_resident(const MemoryPlan& plan) { return plan.fits() && plan.options.resident_share == 1; }

void clear_layout(config::Run& run) {
  config::Parallel& settings = *run.mutable_parallel();
  settings.clear_expert();
  settings.clear_pipeline();
  settings.clear_context();
  settings.clear_shard_weights();
}

// Offloading comes last, since its time is the least sure and its hosts must pin so much.
void sort_by_speed(std::vector<Prediction>& predictions) {
  std::ranges::stable_sort(predictions, std::less<>(), [](const Prediction& each) {
    return std::tuple(!each.fits(), !is_resident(each),
                      each.fits() ? each.step_s() : each.memory.peak());
  });
}

// By the modules' costs, which takes milliseconds. It stops at the first context that brings
// nothing.
std::vector<Prediction> search(const config::Run& run, const config::Hardware& hardware,
                               const Resources& ranks, Purpose purpose) {
  std::vector<Prediction> found;
  for (const int context : open_contexts(run, ranks)) {
    for (const config::Run& tried : open_layouts(run, ranks, context)) {
      found.push_back(predict_roughly(tried, hardware, ranks, plan_memory(tried, ranks, purpose),
                                      purpose.items));
    }
    sort_by_speed(found);
    if (!found.empty() && is_resident(found.front()) &&
        found.front().layout.axes().context < context)
      break;
  }
  return found;
}

}  // namespace

config::Run with_layout(config::Run run, const ExpertLayout& layout) {
  config::Parallel& settings = *run.mutable_parallel();
  // Beside a dense model, the setting is a teacher's.
  if (layout.experts() > 1) settings.set_expert(static_cast<int32_t>(layout.largest_ep_group()));
  settings.set_pipeline(layout.axes().pipeline);
  settings.set_context(layout.axes().context);
  settings.set_shard_weights(layout.axes().shards_weights);
  return run;
}

std::string settings_of(const ExpertLayout& layout) {
  const Axes& axes = layout.axes();
  return concat("parallel.expert=", layout.largest_ep_group(),
                axes.pipeline > 1 ? concat(" parallel.pipeline=", axes.pipeline) : "",
                axes.context > 1 ? concat(" parallel.context=", axes.context) : "",
                axes.shards_weights ? " parallel.shard_weights=true" : "");
}

std::string other_axes_as_text(const Axes& axes) {
  std::vector<std::string> parts;
  if (axes.pipeline > 1) {
    const int turns = axes.chunks() / axes.pipeline;
    parts.push_back(concat(axes.pipeline, " pipeline stages",
                           turns > 1 ? concat(" of ", turns, " chunks each") : ""));
  }
  if (axes.context > 1) parts.push_back(concat(axes.context, " ranks for each sequence"));
  if (axes.shards_weights) parts.emplace_back("sharded weights");
  return absl::StrJoin(parts, ", ");
}

config::Run with_chosen_layout(const config::Run& run, const config::Hardware* gpu,
                               const Resources& ranks, Purpose purpose) {
  const MemoryPlan plain = plan_memory(run, ranks, purpose);
  // Within a host, the plain layout is close to the fastest.
  const bool spans_hosts = gpu != nullptr && std::ranges::max(ranks.hosts) > 0;
  if (ranks.hosts.size() == 1 || (is_resident(plain) && !spans_hosts) ||
      (plain.fits() && run.memory().has_resident_share()))
    return run;
  // A CPU's rates are measured, and would differ from job to job.
  config::Hardware rates = gpu != nullptr ? *gpu : config::Hardware();
  rates.set_gpu(gpu != nullptr);
  const std::vector<Prediction> found = search(run, rates, ranks, purpose);
  if (found.empty() || !found.front().fits()) return run;
  if (is_resident(plain) && predict_roughly(run, rates, ranks, plain, purpose.items).step_s() <
                                kSureGain * found.front().step_s())
    return run;
  return with_layout(run, found.front().layout);
}

std::vector<Prediction> rank_layouts(config::Run run, const config::Hardware& hardware, int ranks,
                                     ItemCounts items) {
  clear_layout(run);
  const Resources resources = resources_of(hardware, run, ranks);
  const Purpose purpose = Purpose::training().with(items);
  const int largest = std::clamp(run.model().experts().count(), 1, ranks);
  std::set<int> limits{largest, std::min(largest, hardware.ranks_per_host())};
  for (int limit = 1; limit < largest; limit *= 2) limits.insert(limit);
  std::set<int> group_counts;
  std::vector<Prediction> predictions;
  for (config::Run plain = run; const int limit : limits) {
    plain.mutable_parallel()->set_expert(limit);
    const MemoryPlan memory_plan = plan_memory(plain, resources, purpose);
    if (group_counts.insert(memory_plan.layout.ep_groups()).second)
      predictions.push_back(predict(plain, hardware, resources, memory_plan, items));
  }
  const size_t most = predictions.size() + kOtherLayouts;
  for (const Prediction& rough : search(run, hardware, resources, purpose)) {
    if (rough.fits() && predictions.size() < most &&
        !other_axes_as_text(rough.layout.axes()).empty())
      predictions.push_back(
          predict(with_layout(run, rough.layout), hardware, resources, rough, items));
  }
  sort_by_speed(predictions);
  return predictions;
}

std::optional<int> fewest_ranks(config::Run run, const config::Hardware& hardware,
                                ItemCounts items) {
  constexpr int kMostRanks = 16384;
  clear_layout(run);
  run.mutable_memory()->set_resident_share(1);
  const Purpose purpose = Purpose::training().with(items);
  const Resources one = resources_of(hardware, run, 1);
  const double state = plan_memory(run, one, purpose).memory.state();
  for (int count = 1; count <= kMostRanks; count *= 2) {
    if (state > real(one.device_bytes) * count) continue;
    if (fits_in_some_layout(run, resources_of(hardware, run, count), purpose)) return count;
    // By now the state is next to nothing, so more ranks will not help.
    if (count > 64 && 64 * state < real(one.device_bytes) * count) break;
  }
  return std::nullopt;
}

}  // namespace moiety
