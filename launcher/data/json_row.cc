#include "launcher/data/json_row.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "launcher/data/json_text.h"
#include "launcher/data/labelled_row.h"
#include "launcher/data/token_source.h"

namespace moiety {
namespace {

using Json = nlohmann::json;

bool is_blank(const Json& value) {
  return value.is_string() ? value.get_ref<const std::string&>().empty() : value.empty();
}

bool has_filled(const Json& object, const std::string& key) {
  const Json* value = value_of(object, key);
  return value != nullptr && !is_blank(*value);
}

// The key that lists the row's files of a kind. `other_list` is common in rows that merely say
// where they came from, so it counts only where files are expected.
const char* list_key(const Json& object, const RowFields& fields, size_t kind) {
  const MediaNames& names = kMediaNames[kind];
  if (!has_filled(object, names.other_list) || has_filled(object, names.list)) return names.list;
  const auto has_placeholder = [&](const std::string& key) {
    const Json* value = value_of(object, key);
    if (value == nullptr) return false;
    if (value->is_array()) return std::ranges::count(*value, Json(names.placeholder)) > 0;
    return value->is_string() &&
           value->get_ref<const std::string&>().find(names.placeholder) != std::string::npos;
  };
  const bool expected = fields.takes[kind] || has_placeholder(fields.prompt) ||
                        has_placeholder(fields.text) || has_placeholder("input_ids");
  return expected ? names.other_list : names.list;
}

std::vector<int32_t> tokens_of_string(std::string_view text, bool marks_placeholders) {
  std::vector<int32_t> tokens;
  tokens.reserve(text.size());
  for (size_t next = 0; next < text.size();) {
    tokens.push_back(static_cast<uint8_t>(text[next++]));
    if (tokens.back() != '<' || !marks_placeholders) continue;
    for (const MediaNames& names : kMediaNames) {
      if (!text.substr(next - 1).starts_with(names.placeholder)) continue;
      tokens.back() = names.mark;
      next += names.placeholder.size() - 1;
      break;
    }
  }
  return tokens;
}

// Tables write 7 as 7.0 once a column has a gap.
bool is_index(const Json& value) {
  const double number = value.is_number() ? value.get<double>() : -1;
  return number >= 0 && number <= INT32_MAX && number == std::floor(number);
}

void append_field(const Json& value, const std::string& key, const RowFields& fields,
                  JsonRow& row) {
  if (!value.is_string() && !value.is_array()) {
    refuse('"', key, "\" is ", described(value), ", not text or a list of ids");
  }
  const std::vector<int32_t> tokens = tokens_of(value, key, fields);
  // Placeholders need no tokenizer.
  const bool neutral = !tokens.empty() && std::ranges::all_of(tokens, is_mark);
  if (value.is_string() != row.is_text && !neutral) {
    refuse('"', key, "\" is a string, but the rest of its row is ids");
  }
  row.tokens.insert(row.tokens.end(), tokens.begin(), tokens.end());
}

std::vector<std::string> listed_files(const Json& object, const char* key) {
  const Json* list = value_of(object, key);
  if (list == nullptr) return {};
  std::vector<std::string> names;
  for (const Json& entry :
       list->is_array() ? std::span(list->get_ref<const Json::array_t&>()) : std::span(list, 1)) {
    // The datasets library stores a file as its path, its bytes, or both.
    if (has_filled(entry, "bytes")) {
      refuse('"', key, "\" holds a file's bytes. Save the files, and name them");
    }
    const Json& name = has_filled(entry, "path") ? entry["path"] : entry;
    if (!name.is_string()) refuse('"', key, "\" holds ", described(name), ", not a file's name");
    names.push_back(name.get<std::string>());
    if (names.back().find('\0') != std::string::npos) refuse('"', key, "\" has a zero byte");
  }
  return names;
}

int32_t label_of(const Json& value) {
  if (!is_index(value)) {
    refuse("\"label\" is ", described(value), ", not the number of a class, from 0");
  }
  return value.get<int32_t>();
}

std::vector<float> action_of(const Json& value) {
  if (!value.is_array()) refuse("\"action\" is ", described(value), ", not a list of numbers");
  std::vector<float> action;
  for (const Json& entry : value) {
    if (!entry.is_number() || std::abs(entry.get<double>()) > 1e18) {
      refuse("\"action\" holds ", described(entry), ", not a number within 1e18 of 0");
    }
    action.push_back(entry.get<float>());
  }
  return action;
}

void read_head_targets(const Json& object, const RowFields& fields, JsonRow& row) {
  if (const Json* label = fields.label ? value_of(object, "label") : nullptr) {
    row.label = label_of(*label);
  }
  if (const Json* action = fields.action ? value_of(object, "action") : nullptr) {
    row.action = action_of(*action);
  }
}

[[noreturn]] void refuse_without_text(const Json& object, const RowFields& fields) {
  constexpr int kMostKeysNamed = 20;
  if (object.contains(fields.text)) refuse("its \"", fields.text, "\" is null");
  for (const char* key : {"messages", "conversations"}) {
    if (!has_filled(object, key)) continue;
    refuse("it is a conversation (\"", key, "\"), which needs a model.tokenizer with a ",
           "chat template");
  }
  std::string keys;
  int named = 0;
  for (const auto& item : object.items()) {
    if (named++ < kMostKeysNamed) keys += " " + quoted_key(item.key());
  }
  refuse("it has no \"", fields.text, "\". Set the source's text_field to one of its keys:", keys);
}

std::vector<std::string> unused_keys(const Json& object, const RowFields& fields) {
  std::vector<std::string> unused;
  for (const auto& [key, value] : object.get_ref<const Json::object_t&>()) {
    const bool used = key == fields.text || key == fields.prompt ||
                      (fields.label && key == "label") || (fields.action && key == "action") ||
                      (fields.examples &&
                       (key == list_key(object, fields, 0) || key == list_key(object, fields, 1)));
    if (!used && !is_blank(value)) unused.push_back(quoted_key(key));
  }
  return unused;
}

}  // namespace

void read_media(const Json& object, const RowFields& fields, JsonRow& row) {
  const std::array keys{list_key(object, fields, 0), list_key(object, fields, 1)};
  const std::array list_names{quoted_key(keys[0]), quoted_key(keys[1])};
  row.media =
      files_for_marks(row.tokens, {listed_files(object, keys[0]), listed_files(object, keys[1])},
                      {list_names[0].c_str(), list_names[1].c_str()});
}

void refuse_media(const Json& object, const RowFields& fields) {
  for (size_t kind = 0; kind < kMediaNames.size(); ++kind) {
    const char* key = list_key(object, fields, kind);
    if (!has_filled(object, key)) continue;
    throw FileFault(concat("it has \"", key, "\", but the model reads only text"));
  }
}

const Json* value_of(const Json& object, const std::string& key) {
  const auto found = object.find(key);
  return key.empty() || found == object.end() || found->is_null() ? nullptr : &*found;
}

bool is_example(const Json& object, const RowFields& fields) {
  const auto has = [&](const std::string& key) { return !key.empty() && object.contains(key); };
  return has(list_key(object, fields, 0)) || has(list_key(object, fields, 1)) ||
         has(fields.prompt) || (fields.label && has("label")) || (fields.action && has("action"));
}

int32_t token_of_id(const Json& id, const std::string& key, const RowFields& fields) {
  for (size_t kind = 0; fields.examples && kind < kMediaNames.size(); ++kind) {
    const int32_t placeholder_id = fields.media_tokens[kind];
    if (id.is_string() ? id.get_ref<const std::string&>() == kMediaNames[kind].placeholder
                       : placeholder_id >= 0 && id == placeholder_id) {
      return kMediaNames[kind].mark;
    }
  }
  if (!is_index(id)) refuse('"', key, "\" holds ", described(id), ", which is not a token id");
  return id.get<int32_t>();
}

std::vector<int32_t> tokens_of(const Json& value, const std::string& key, const RowFields& fields) {
  if (value.is_string()) {
    return tokens_of_string(value.get_ref<const std::string&>(), fields.examples);
  }
  std::vector<int32_t> tokens;
  for (const Json& id : value) tokens.push_back(token_of_id(id, key, fields));
  return tokens;
}

std::vector<MediaFile> files_for_marks(std::span<const int32_t> tokens,
                                       const std::array<std::vector<std::string>, 2>& names,
                                       const std::array<const char*, 2>& list_names) {
  for (size_t kind = 0; kind < names.size(); ++kind) {
    const int64_t count = std::ranges::count(tokens, kMediaNames[kind].mark);
    if (count == std::ssize(names[kind])) continue;
    refuse("the number of ", kMediaNames[kind].placeholder, " placeholders is ", count, ", but ",
           list_names[kind], " names ", names[kind].size());
  }
  std::vector<MediaFile> files;
  std::array<size_t, 2> taken{};
  for (const int32_t token : tokens) {
    if (!is_mark(token)) continue;
    const size_t kind = token == kMediaNames[0].mark ? 0 : 1;
    files.push_back({kMediaNames[kind].modality, names[kind][taken[kind]++]});
  }
  return files;
}

JsonRow parse_row(const Json& object, const RowFields& fields) {
  if (!object.is_object()) refuse("it is ", described(object), ", not an object");
  if (is_labelled_row(object, fields)) return parse_labelled_row(object, fields);
  JsonRow row;
  row.unused = unused_keys(object, fields);
  read_head_targets(object, fields, row);
  const bool teaches_heads = row.label >= 0 || !row.action.empty();
  const Json* prompt = value_of(object, fields.prompt);
  const Json* text = value_of(object, fields.text);
  if (text == nullptr && !(teaches_heads && prompt != nullptr)) refuse_without_text(object, fields);
  const auto is_list = [](const Json* value) { return value != nullptr && value->is_array(); };
  row.is_text = !is_list(text) && !is_list(prompt);
  row.has_prompt = prompt != nullptr;
  if (row.has_prompt) {
    if (!fields.examples) refuse_media(object, fields);
    append_field(*prompt, fields.prompt, fields, row);
    // The answer's first token needs one to follow, as it has in generation.
    if (row.is_text && row.tokens.empty()) row.tokens.push_back(kEndOfDocument);
    row.prompt_length = std::ssize(row.tokens);
  }
  if (text != nullptr) {
    append_field(*text, fields.text, fields, row);
    if (row.is_text && !row.tokens.empty()) row.tokens.push_back(kEndOfDocument);
  }
  if (fields.examples) read_media(object, fields, row);
  const bool only_heads = teaches_heads && row.prompt_length > 0;
  if (row.has_prompt && !only_heads && std::ssize(row.tokens) <= larger(row.prompt_length, 1)) {
    refuse("its answer has no token to predict");
  }
  return row;
}

}  // namespace moiety
