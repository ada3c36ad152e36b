#include "launcher/metrics/event_tags.h"

#include <cmath>
#include <nlohmann/json.hpp>
#include <numeric>

#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"

namespace moiety {
namespace {

using Summary = tensorboard::Event::Summary;

std::string tag_of(const std::string& key) {
  constexpr std::array kGroups{
      std::pair{"speed/",
                "step_s tokens_per_s tflops peak_share comm_s exposed_comm_s peak_memory_bytes"},
      std::pair{"experts/",
                "rank_load dropped experts_moved resident_rows experts_per_token balance_loss "
                "importance_loss diversity_loss router_diversity_loss z_loss"}};
  for (const auto& [group, keys] : kGroups) {
    for (const auto known : absl::StrSplit(keys, ' ')) {
      if (key == known) return group + key;
    }
  }
  if (absl::StrContains(key, "validation_"))
    return "validation/" + absl::StrReplaceAll(key, {{"validation_", ""}});
  return "train/" + key;
}

void add_scalar(Summary& summary, const std::string& tag, double value) {
  tensorboard::Event::Value& added = *summary.add_values();
  added.set_tag(tag);
  added.set_scalar(static_cast<float>(value));
}

void add_expert_load(Summary& summary, const std::vector<std::vector<double>>& layers) {
  double idle = 0;
  for (int layer = 0; const std::vector<double>& rows : layers) {
    const double mean =
        std::max(1.0, std::reduce(rows.begin(), rows.end())) / static_cast<double>(rows.size());
    const auto [least, most] = std::ranges::minmax(rows);
    add_scalar(summary, absl::StrFormat("least_load/layer_%02d", layer), least / mean);
    add_scalar(summary, absl::StrFormat("most_load/layer_%02d", layer++), most / mean);
    idle += static_cast<double>(std::ranges::count(rows, 0));
  }
  if (!layers.empty()) add_scalar(summary, "experts/idle", idle);
}

}  // namespace

Summary summary_of_metrics(const std::string& json_line) {
  const auto figures = nlohmann::ordered_json::parse(json_line);
  Summary summary;
  for (const auto& [key, value] : figures.items()) {
    if (key == "expert_tokens") add_expert_load(summary, value);
    if (key != "step" && (value.is_number() || value.is_null()))
      add_scalar(summary, tag_of(key), value.is_null() ? NAN : value.get<double>());
  }
  return summary;
}

// TensorBoard reads Markdown, in which an indented block stays as it is.
Summary summary_of_text(const std::string& tag, const std::string& text) {
  constexpr int kStringType = 7;
  Summary summary;
  tensorboard::Event::Value& value = *summary.add_values();
  value.set_tag(tag);
  value.mutable_metadata()->mutable_plugin()->set_name("text");
  value.mutable_tensor()->set_type(kStringType);
  value.mutable_tensor()->add_strings("    " + absl::StrReplaceAll(text, {{"\n", "\n    "}}));
  return summary;
}

}  // namespace moiety
