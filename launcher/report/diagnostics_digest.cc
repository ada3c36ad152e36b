#include "launcher/report/run_digest.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "absl/strings/escaping.h"
#include "runtime/base/error.h"
#include "runtime/base/portable.h"

namespace moiety {
namespace {

constexpr int64_t kMostDiagnosedSteps = 256;
constexpr int64_t kSnapshots = 12;
constexpr int64_t kDiagnosticBytesToParse = 32 << 20;  // or else just the snapshots
constexpr int64_t kWidestAttentionMap = 256;

// `count` of the numbers below `size`, if there are so many.
std::vector<int64_t> evenly_spaced(int64_t size, int64_t count) {
  count = std::min(size, count);
  std::vector<int64_t> chosen(count);
  for (int64_t index = 1; index < count; ++index) chosen[index] = index * (size - 1) / (count - 1);
  return chosen;
}

// Copying a value recurses, so a damaged line's depth could overflow the stack.
bool is_shallow(int depth, PageData::parse_event_t /*event*/, PageData& /*value*/) {
  return depth < 16;
}

// An empty object if there is no such member, which a loop then passes over.
const PageData& member_of(const PageData& object, const char* key) {
  static const PageData kNothing = PageData::object();
  return object.contains(key) ? object.at(key) : kNothing;
}

// Null, which stands for what was not finite, becomes 0.
std::vector<double> numbers_in(const PageData& list) {
  std::vector<double> numbers;
  for (const PageData& each : list) {
    numbers.push_back(each.is_null() ? 0 : rounded_for_page(each.get<double>()));
  }
  return numbers;
}

std::string router_name(const PageData& router) {
  return concat("layers.", router.at("layer").get<int64_t>());
}

// Its cells are [queries, columns] in base 64, with 255 for `peak`. In a wide map a column is the
// mean of `pooled` features.
PageData attention_to_page(const PageData& map) {
  const PageData& weights = map.at("weights");
  const int64_t features = weights.empty() ? 0 : std::ssize(weights.front());
  if (features == 0) return nullptr;
  const int64_t pooled = divide_up(features, kWidestAttentionMap);
  const int64_t columns = divide_up(features, pooled);
  std::vector<double> means;
  for (const PageData& query : weights) {
    std::vector<double> row = numbers_in(query);
    row.resize(features);
    for (int64_t first = 0; first < features; first += pooled) {
      const int64_t count = std::min(pooled, features - first);
      means.push_back(std::reduce(&row[first], &row[first] + count) / static_cast<double>(count));
    }
  }
  const double peak = std::max(std::ranges::max(means), 1e-30);
  std::string cells;
  for (const double mean : means) {
    cells.push_back(static_cast<char>(std::lround(255 * std::max(0.0, mean) / peak)));
  }
  return {{"queries", weights.size()},
          {"columns", columns},
          {"pooled", pooled},
          {"peak", peak},
          {"cells", absl::Base64Escape(cells)}};
}

PageData snapshot_of(int64_t step, const PageData& record) {
  PageData histograms = PageData::object(), attention = histograms, loads = histograms;
  for (const auto& [layer, modalities] : member_of(record, "activations").items()) {
    for (const auto& [modality, figures] : modalities.items()) {
      histograms[layer][modality] = numbers_in(member_of(figures, "histogram"));
    }
  }
  for (const auto& [layer, map] : member_of(record, "attention_maps").items()) {
    if (PageData page = attention_to_page(map); !page.is_null()) attention[layer] = std::move(page);
  }
  for (const PageData& router : member_of(record, "routers")) {
    for (const auto& [modality, shares] : member_of(router, "load_by_modality").items()) {
      loads[router_name(router)][modality] = numbers_in(shares);
    }
  }
  return {{"step", step},
          {"edges", numbers_in(member_of(record, "histogram_edges"))},
          {"histograms", histograms},
          {"attention", attention},
          {"loadByModality", loads}};
}

void add_to_groups(int64_t step, const PageData& record, std::map<std::string, SeriesSet>& groups) {
  const auto add = [&](const std::string& group, const std::string& name, const PageData& value) {
    if (value.is_number()) groups[group].add(name, step, value.get<double>());
  };
  for (const char* group : {"gradient_norms", "gradient_cosines"}) {
    for (const auto& [name, value] : member_of(record, group).items()) add(group, name, value);
  }
  for (const auto& [name, values] : member_of(record, "gates").items()) {
    for (size_t index = 0; index < values.size(); ++index) {
      add("gates", values.size() == 1 ? name : concat(name, "[", index, "]"), values.at(index));
    }
  }
  for (const auto& [layer, modalities] : member_of(record, "activations").items()) {
    for (const auto& [modality, figures] : modalities.items()) {
      add("deviation/" + modality, layer, member_of(figures, "deviation"));
    }
  }
  for (const PageData& router : member_of(record, "routers")) {
    for (const auto& [key, value] : router.items()) {
      if (key != "layer") add(key, router_name(router), value);
    }
  }
}

}  // namespace

PageData digest_diagnostics(LogReader& log) {
  std::vector<std::pair<int64_t, int64_t>> lines;  // the step and offset of each
  int64_t longest = 1;
  while (const std::optional<LogReader::Line> line = log.next()) {
    lines.emplace_back(line->step, line->offset);
    longest = std::max(longest, std::ssize(line->text));
  }
  const std::vector<int64_t> chosen =
      evenly_spaced(std::ssize(lines),
                    std::clamp(kDiagnosticBytesToParse / longest, kSnapshots, kMostDiagnosedSteps));
  const std::vector<int64_t> pictured = evenly_spaced(std::ssize(chosen), kSnapshots);

  std::map<std::string, SeriesSet> groups;
  PageData page{{"groups", PageData::object()}, {"snapshots", PageData::array()}};
  for (int64_t index = 0; index < std::ssize(chosen); ++index) {
    const auto [step, offset] = lines[chosen[index]];
    const std::string_view text = log.text_at(offset);
    try {
      const PageData record = PageData::parse(text, is_shallow);
      add_to_groups(step, record, groups);
      if (std::ranges::binary_search(pictured, index)) {
        page["snapshots"].push_back(snapshot_of(step, record));
      }
    } catch (const PageData::exception&) {
      log.leave_out();
    }
  }
  for (const auto& [name, group] : groups) page["groups"][name] = group.to_page();
  return page;
}

}  // namespace moiety
