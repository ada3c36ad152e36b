#include "launcher/memory/axes.h"

#include "launcher/config/preferences.h"
#include "model/config/attention.h"
#include "parallel/pipeline/order.h"

namespace moiety {
namespace {

// The embedding, each layer, and the head.
std::vector<double> unit_flops(const config::Run& run, ItemCounts items) {
  const Workload work{.length = run.data().sequence_length(), .items = items};
  const ModelOutline outline(run.model());
  std::vector<double> flops;
  for (int unit = 0; unit <= outline.decoder.head().unit(); ++unit)
    flops.push_back(outline.decoder.cost(work, {unit, unit + 1}).flops);
  if (has_teacher(run))
    flops.back() +=
        ModelOutline(teacher_run(run).model()).decoder.cost(work).flops / 3;  // no backward
  return flops;
}

// The units that may begin a chunk. A layer stays with the one whose indexer selects its keys.
std::vector<int> first_units(const config::Model& model) {
  std::vector<int> units{0};
  for (int layer = 0; layer <= model.layers(); ++layer) {
    const int source =
        layer < model.layers() ? selecting_layer(model, layer).value_or(layer) : layer;
    while (units.back() > source + 1) units.pop_back();
    if (source == layer) units.push_back(layer + 1);
  }
  return units;
}

std::vector<int> cut_units(const config::Run& run, ItemCounts items, int chunks) {
  const std::vector<int> firsts = first_units(run.model());
  std::vector<double> flops;
  int unit = 0;
  for (const double each : unit_flops(run, items)) {
    if (std::ranges::binary_search(firsts, unit++)) flops.push_back(0);
    flops.back() += each;
  }
  std::vector<int> cuts = cut_by_cost(flops, chunks);
  for (int& cut : cuts) cut = firsts[cut];
  return cuts;
}

}  // namespace

int most_chunks(const config::Model& model) { return static_cast<int>(first_units(model).size()); }

std::string objection_to_axes(const config::Run& run, int ranks) {
  const config::Parallel& settings = run.parallel();
  const int stages = std::max(1, settings.pipeline());
  const int context = std::max(1, settings.context());
  if (ranks % (stages * context) != 0) {
    return concat("parallel.pipeline (", stages, ") times parallel.context (", context,
                  ") must divide the number of ranks, which is ", ranks);
  }
  const int chunks = stages * std::max(1, settings.virtual_stages());
  if (stages == 1 || chunks <= most_chunks(run.model())) return "";
  return concat("parallel.pipeline",
                settings.has_virtual_stages() ? " times parallel.virtual_stages" : "", " is ",
                chunks, ", but the model has only ", most_chunks(run.model()) - 2,
                most_chunks(run.model()) - 2 < run.model().layers()
                    ? " groups of layers that share an indexer"
                    : " layers",
                ", an embedding and a head");
}

Axes axes_of(const config::Run& run, int ranks, ItemCounts items, int virtual_stages) {
  const config::Parallel& settings = run.parallel();
  Axes axes{std::max(1, settings.pipeline()), std::max(1, settings.context())};
  axes.shards_weights = settings.shard_weights() && ranks > axes.pipeline;
  if (axes.pipeline > 1) axes.cuts = cut_units(run, items, axes.pipeline * virtual_stages);
  return axes;
}

std::vector<double> chunk_flops(const config::Run& run, const Axes& axes, ItemCounts items) {
  std::vector<double> flops(axes.chunks());
  int unit = 0;
  for (const double each : unit_flops(run, items)) flops[axes.chunk_of(unit++)] += each;
  return flops;
}

}  // namespace moiety
