#include "launcher/plan/plan_report.h"

#include <iostream>
#include <nlohmann/json.hpp>

#include "absl/strings/str_format.h"
#include "launcher/memory/advice.h"
#include "launcher/memory/paths.h"
#include "launcher/plan/kernel_table.h"
#include "launcher/plan/layouts.h"
#include "runtime/base/readable.h"
#include "runtime/ops/cross_entropy.h"

namespace moiety {
namespace {

constexpr const char* kUncheckedRates =
    "Times are predictions. Only one H100's rates were checked; links and other GPUs are "
    "assumptions.";

int64_t group_size(const Prediction& prediction) { return prediction.layout.largest_ep_group(); }

const char* recompute_name(const Prediction& prediction) {
  constexpr std::array kNames{"NOTHING", "EXPERTS", "BLOCKS"};
  return kNames.at(static_cast<size_t>(prediction.options.recompute));
}

struct PlanReport : PlanRequest {
  ModelOutline outline{run.model()};
  Prediction configured = predict(
      with_chosen_layout(run, hardware.gpu() ? &hardware : nullptr,
                         resources_of(hardware, run, ranks), Purpose::training().with(items)),
      hardware, ranks, items);
  std::vector<Prediction> layouts = rank_layouts(run, hardware, ranks, items);
  std::optional<int> fewest = hardware.gpu() ? fewest_ranks(run, hardware, items) : std::nullopt;

  explicit PlanReport(const PlanRequest& request) : PlanRequest(request) {}

  std::string paths() const {
    const Resources resources = resources_of(hardware, run, ranks);
    return paths_as_text(planned_paths(run, resources.precision, resources.gpu_capability));
  }

  // For a run that does not fit as configured.
  std::string advice() const {
    const auto of = [&](int count) { return resources_of(hardware, run, count); };
    return advice_to_fit(run, of(ranks), Purpose::training().with(items), of);
  }

  // Empty if the ranks have nearly equal shares of the batch.
  std::string idleness() const {
    const int64_t batch = run.train().global_batch();
    if (const int replicas = configured.layout.replicas(); replicas < ranks) {
      return 5 * batch > 4 * round_up(batch, replicas)
                 ? ""
                 : concat("The batch does not divide evenly among ", replicas,
                          " replicas. train.global_batch=", round_up(batch, replicas),
                          " would use them all");
    }
    const int64_t share = divide_up(batch, ranks);
    if (5 * batch > 4 * share * ranks) return "";
    const int64_t full = batch - (share - 1) * ranks;
    std::string text = share == 1
                           ? concat(ranks - full, " of the ", ranks,
                                    " ranks get no sequence, and idle unless they compute experts")
                           : concat(ranks - full, " of the ", ranks, " ranks get ", share - 1,
                                    " of the sequences, and wait for those with ", share);
    text += concat(". train.global_batch=", share * ranks, " would use them all");
    const auto fewer = static_cast<int>(divide_up(batch, share));
    const Prediction best = rank_layouts(run, hardware, fewer, items).front();
    if (fewer == ranks || !best.fits()) return text;
    return text + absl::StrFormat(", and with this batch --ranks %d would take %.3g s a step",
                                  fewer, best.step_s());
  }

  double tokens_per_s(const Prediction& prediction) const {
    return real(items.sides * run.train().global_batch() * run.data().sequence_length()) /
           prediction.step_s();
  }

  double rank_hours(const Prediction& prediction) const {
    return prediction.step_s() * real(run.train().steps()) * ranks / 3600;
  }

  nlohmann::ordered_json json_of(const Prediction& each) const {
    const MemoryUse& memory = each.memory;
    return {
        {"expert", group_size(each)},
        {"pipeline", each.layout.axes().pipeline},
        {"virtual_stages", each.layout.axes().chunks() / each.layout.axes().pipeline},
        {"context", each.layout.axes().context},
        {"shard_weights", each.layout.axes().shards_weights},
        {"micro_batch", each.micro_batch},
        {"paired_passes", each.options.pairs},
        {"recompute", recompute_name(each)},
        {"resident_share", each.options.resident_share},
        {"slots", each.layout.slots_of(0)},
        {"load_limit", each.load_limit},
        {"logit_rows", ops::logit_rows_at_once(hardware.gpu() ? kGpuTiling : kCpuTiling,
                                               run.model().vocabulary(), each.options.logit_rows)},
        {"background_save", each.saves_in_background},
        {"fits", each.fits()},
        {"memory_bytes",
         {{"weights", memory.weights},
          {"gradients", memory.gradients},
          {"optimizer", memory.optimizer},
          {"activations", memory.activations},
          {"buffers", memory.buffers},
          {"teacher", memory.teacher},
          {"total", memory.total()},
          {"uneven_load", memory.uneven_load},
          {"gaps", memory.gaps},
          {"reserved", memory.reserved()},
          {"on_host", memory.on_host},
          {"save_copy", memory.save_copy},
          {"samples", memory.samples}}},
        {"sent_bytes",
         {{"within_host", each.tokens.within_host + each.gradients.within_host},
          {"between_hosts", each.tokens.between_hosts + each.gradients.between_hosts},
          {"offloaded", each.offloaded_bytes}}},
        {"step_s", each.step_s()},
        {"comm_s", each.communication_s},
        {"exposed_comm_s", each.exposed_s},
        {"bubble_s", each.bubble_s},
        {"messages", std::llround(each.messages)},
        {"rank_hours", rank_hours(each)},
        {"tokens_per_s", tokens_per_s(each)}};
  }

  void print_json() const {
    nlohmann::ordered_json all{{"ranks", ranks},
                               {"parameters", outline.total_size()},
                               {"active_parameters", outline.active_size()},
                               {"flops_per_token", flops_per_token(run, items)},
                               {"configured", json_of(configured)}};
    if (hardware.gpu()) all.update({{"caveat", kUncheckedRates}, {"paths", paths()}});
    if (fewest) all["fewest_gpus"] = *fewest;
    if (!configured.fits()) all["advice"] = advice();
    if (const std::string idle = idleness(); !idle.empty()) all["idle_ranks"] = idle;
    for (const Prediction& each : layouts) all["layouts"].push_back(json_of(each));
    for (const NamedTime& line : configured.kernels)
      all["configured"]["kernels"].push_back(json_of_kernel(line));
    std::cout << all << std::endl;
  }

  void print_configured() const {
    const Prediction& it = configured;
    const MemoryUse& memory = it.memory;
    absl::PrintF("%s parameters, %s active; %.4g GFLOP for each token\n",
                 with_commas(outline.total_size()), with_commas(outline.active_size()),
                 flops_per_token(run, items) / 1e9);
    absl::PrintF("A step has %d %s of %d tokens\n", run.train().global_batch(),
                 items.sides == 2 ? "pairs of sequences" : "sequences",
                 run.data().sequence_length());
    if (hardware.gpu()) absl::PrintF("%s\n", paths());
    absl::PrintF(
        "\nPredicted for %d rank%s in expert-parallel groups of %d, with micro-batches of %d and "
        "an even load\n",
        ranks, ranks == 1 ? "" : "s", group_size(it), it.micro_batch);
    if (const std::string other = other_axes_as_text(it.layout.axes()); !other.empty())
      absl::PrintF("  Layout            %s\n", other);
    absl::PrintF("  Memory on a rank  %s\n", in_gib(memory.reserved()));
    for (const auto& [kind, bytes] : {std::pair("weights", memory.weights),
                                      {"gradients", memory.gradients},
                                      {"optimizer", memory.optimizer},
                                      {"activations", memory.activations},
                                      {"buffers", memory.buffers},
                                      {"teacher", memory.teacher},
                                      {"uneven load", memory.uneven_load},
                                      {"gaps", memory.gaps},
                                      {"and on the host", memory.on_host},
                                      {"and for a save", memory.save_copy}}) {
      if (bytes > 0) absl::PrintF("    %-15s %s\n", kind, in_gib(bytes));
    }
    if (!it.fits()) {
      absl::PrintF("  Too much: %s\n", it.shortage);
      return;
    }
    if (group_size(it) > 1)
      absl::PrintF("  Room for a load   %.3g times the mean\n", it.load_limit);
    absl::PrintF("  Sent by a rank    %-14s%s\n", "within a host", "between hosts");
    for (const auto& [kind, traffic] :
         {std::pair("tokens", it.tokens), {"parameters", it.gradients}}) {
      absl::PrintF("    %-15s %-14s%s\n", kind, in_gib(traffic.within_host),
                   in_gib(traffic.between_hosts));
    }
    absl::PrintF(
        "  Step              %.3g s, of which %.3g s is waiting; communication takes %.3g s\n",
        it.step_s(), it.exposed_s, it.communication_s);
    if (it.bubble_s > 0) absl::PrintF("  Pipeline bubble   %.3g s of that\n", it.bubble_s);
    if (ranks > 1) absl::PrintF("  Messages          %.0f calls in a step\n", it.messages);
    if (hardware.gpu())
      absl::PrintF("  The whole run     %s for %s steps, or %s GPU-hours\n",
                   readable_time(it.step_s() * static_cast<double>(run.train().steps())),
                   with_commas(run.train().steps()),
                   with_commas(std::llround(std::ceil(rank_hours(it)))));
    absl::PrintF("  Speed             %s tokens/s, %.3g TFLOP/s on each rank\n",
                 with_commas(std::llround(tokens_per_s(it))),
                 tokens_per_s(it) * flops_per_token(run, items) / ranks / 1e12);
    if (by_kernel) absl::PrintF("\n%s", kernel_table(it.kernels));
  }

  void print_layouts() const {
    absl::PrintF("\n%15s %8s %7s %7s %11s %9s %8s %11s %9s %10s\n", "parallel.expert", "pipeline",
                 "context", "sharded", "micro-batch", "recompute", "resident", "memory", "step",
                 "tokens/s");
    for (const Prediction& each : layouts) {
      absl::PrintF("%15d %8d %7d %7s %11d %9s %7.0f%% %11s %s\n", group_size(each),
                   each.layout.axes().pipeline, each.layout.axes().context,
                   each.layout.axes().shards_weights ? "yes" : "no", each.micro_batch,
                   recompute_name(each), 100 * each.options.resident_share,
                   in_gib(each.memory.reserved()),
                   each.fits() ? absl::StrFormat("%7.3g s %10s", each.step_s(),
                                                 with_commas(std::llround(tokens_per_s(each))))
                               : "        does not fit");
    }
    if (!configured.fits()) {
      absl::PrintF("\nAs configured, %s. %s.\n", configured.shortage, advice());
    }
    if (fewest)
      absl::PrintF("\nWith no offloading, the least power of two that fits is --ranks %d.\n",
                   *fewest);
    if (!layouts.front().fits()) {
      absl::PrintF("\nNo layout fits.\n");
      return;
    }
    if (const std::string idle = idleness(); !idle.empty()) absl::PrintF("\n%s.\n", idle);
    absl::PrintF("\nRecommended: %s\n", settings_of(layouts.front().layout));
  }
};

}  // namespace

void print_plan_as_text(const PlanRequest& request) {
  const PlanReport report(request);
  if (request.hardware.gpu()) absl::PrintF("%s\n", kUncheckedRates);
  report.print_configured();
  report.print_layouts();
}

void print_plan_as_json(const PlanRequest& request) { PlanReport(request).print_json(); }

}  // namespace moiety
