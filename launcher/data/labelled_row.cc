#include "launcher/data/labelled_row.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "launcher/data/json_text.h"
#include "runtime/kernels/team.h"

namespace moiety {
namespace {

constexpr const char* kInputIds = "input_ids";
constexpr const char* kLabels = "labels";
constexpr const char* kAttentionMask = "attention_mask";
constexpr std::array kTargetMasks{"assistant_masks", "completion_mask"};
constexpr int kIgnoredLabel = -100;

// Null if the row lacks it.
const nlohmann::json* list_beside_ids(const nlohmann::json& object, const char* key, size_t size) {
  const nlohmann::json* list = value_of(object, key);
  if (list != nullptr && (!list->is_array() || list->size() != size)) {
    refuse('"', key, R"(" is not a list as long as "input_ids")");
  }
  return list;
}

bool is_masked(const nlohmann::json* mask, size_t index) {
  return mask != nullptr && ((*mask)[index] == 0 || (*mask)[index] == false);
}

std::vector<int32_t> labels_of(const nlohmann::json& object, const std::vector<int32_t>& ids,
                               const RowFields& fields) {
  std::vector<int32_t> labels = ids;
  if (const nlohmann::json* given = list_beside_ids(object, kLabels, ids.size())) {
    for (size_t index = 0; index < ids.size(); ++index) {
      const nlohmann::json& label = (*given)[index];
      labels[index] = label == kIgnoredLabel ? kernels::kNone : token_of_id(label, kLabels, fields);
    }
  }
  for (const char* key : kTargetMasks) {
    const nlohmann::json* mask = list_beside_ids(object, key, ids.size());
    for (size_t index = 0; index < ids.size(); ++index) {
      if (is_masked(mask, index)) labels[index] = kernels::kNone;
    }
  }
  return labels;
}

}  // namespace

bool is_labelled_row(const nlohmann::json& object, const RowFields& fields) {
  return fields.text == RowFields().text && value_of(object, kInputIds) != nullptr &&
         (value_of(object, kLabels) != nullptr || value_of(object, fields.text) == nullptr);
}

JsonRow parse_labelled_row(const nlohmann::json& object, const RowFields& fields) {
  if (!fields.examples) refuse_media(object, fields);
  const nlohmann::json& listed = object.at(kInputIds);
  if (!listed.is_array()) refuse("\"input_ids\" is ", described(listed), ", not a list of ids");
  const std::vector<int32_t> ids = tokens_of(listed, kInputIds, fields);
  const std::vector<int32_t> labels = labels_of(object, ids, fields);
  const nlohmann::json* attended = list_beside_ids(object, kAttentionMask, ids.size());
  JsonRow row;
  row.has_prompt = true;
  for (size_t index = 0; index < ids.size(); ++index) {
    if (is_masked(attended, index)) continue;
    row.labels.push_back(row.tokens.empty() || is_mark(ids[index]) || is_mark(labels[index])
                             ? kernels::kNone
                             : labels[index]);
    row.tokens.push_back(ids[index]);
  }
  if (fields.examples) read_media(object, fields, row);
  const auto is_target = [](int32_t label) { return label != kernels::kNone; };
  row.prompt_length = std::ranges::find_if(row.labels, is_target) - row.labels.begin();
  if (row.prompt_length == std::ssize(row.labels)) refuse("it has no token to predict");
  for (const auto& item : object.items()) {
    const std::string& key = item.key();
    const bool used =
        key == kInputIds || key == kLabels || key == kAttentionMask ||
        std::ranges::count(kTargetMasks, key) > 0 ||
        (!row.media.empty() && std::ranges::any_of(kMediaNames, [&](const MediaNames& names) {
          return key == names.list || key == names.other_list;
        }));
    if (!used) row.unused.push_back(quoted_key(key));
  }
  return row;
}

}  // namespace moiety
