#include "launcher/data/json_row.h"

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "launcher/data/token_source.h"
#include "runtime/core/error.h"

namespace moiety {
namespace {

using Json = nlohmann::json;

std::string described(const Json& value) {
  return value.is_number() ? value.dump() : concat("a JSON ", value.type_name());
}

// Null if the key is absent, or holds null as tables write an empty cell.
const Json* value_of(const Json& object, const std::string& key) {
  const auto found = object.find(key);
  return found == object.end() || found->is_null() ? nullptr : &*found;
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

int32_t token_of_id(const Json& id, const std::string& key, const RowFields& fields) {
  for (size_t kind = 0; fields.examples && kind < kMediaNames.size(); ++kind) {
    const int32_t stand_in = fields.media_tokens[kind];
    if (id.is_string() ? id.get_ref<const std::string&>() == kMediaNames[kind].placeholder
                       : stand_in >= 0 && id == stand_in) {
      return kMediaNames[kind].mark;
    }
  }
  if (!id.is_number_unsigned() || id.get<uint64_t>() > INT32_MAX) {
    refuse('"', key, "\" holds ", described(id), ", which is not a token id");
  }
  return id.get<int32_t>();
}

void append_field(const Json& value, const std::string& key, const RowFields& fields,
                  JsonRow& row) {
  const auto refuse_kind = [&] {
    refuse('"', key, "\" must be a string or a list of ids, and the same as the rest of its row");
  };
  if (!value.is_string() && !value.is_array()) refuse_kind();
  const std::vector<int32_t> tokens = tokens_of(value, key, fields);
  // Placeholders need no tokenizer.
  const bool neutral = !tokens.empty() && std::ranges::all_of(tokens, is_mark);
  if (value.is_string() != row.is_text && !neutral) refuse_kind();
  row.tokens.insert(row.tokens.end(), tokens.begin(), tokens.end());
}

std::vector<std::string> listed_files(const Json& object, const char* key) {
  const Json* list = value_of(object, key);
  if (list == nullptr) return {};
  std::vector<std::string> names;
  const auto add = [&](const Json& name) {
    if (!name.is_string()) refuse('"', key, "\" holds ", described(name), ", not a file's name");
    names.push_back(name.get<std::string>());
    if (names.back().find('\0') != std::string::npos) refuse('"', key, "\" has a zero byte");
  };
  if (!list->is_array()) {
    add(*list);
    return names;
  }
  for (const Json& name : *list) add(name);
  return names;
}

int32_t label_of(const Json& value) {
  const double number = value.is_number() ? value.get<double>() : -1;
  if (number < 0 || number > INT32_MAX || number != std::floor(number)) {
    refuse("\"label\" is ", described(value), ", not the number of a class, from 0");
  }
  return static_cast<int32_t>(number);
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
  std::string keys;
  for (const auto& item : object.items()) keys += concat(" \"", item.key(), '"');
  refuse("it has no \"", fields.text, "\". Set the source's text_field to one of its keys:", keys);
}

const Json* field_of(const Json& object, const std::string& key, const RowFields& fields) {
  if (key.empty()) return nullptr;
  return fields.examples || !object.contains(key) ? value_of(object, key) : &object[key];
}

}  // namespace

Json parse_json_object(std::string_view text) {
  Json object = Json::parse(text, nullptr, false);
  if (!object.is_object()) refuse("it is not a whole JSON object on one line, in UTF-8");
  return object;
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
                                       const std::array<const char*, 2>& givers) {
  for (size_t kind = 0; kind < names.size(); ++kind) {
    const int64_t count = std::ranges::count(tokens, kMediaNames[kind].mark);
    if (count == std::ssize(names[kind])) continue;
    refuse("the number of ", kMediaNames[kind].placeholder, " placeholders is ", count, ", but ",
           givers[kind], " names ", names[kind].size());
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
  JsonRow row;
  read_head_targets(object, fields, row);
  const bool teaches_heads = row.label >= 0 || !row.action.empty();
  const Json* prompt = field_of(object, fields.prompt, fields);
  const Json* text = field_of(object, fields.text, fields);
  if (text == nullptr && !(teaches_heads && prompt != nullptr)) refuse_without_text(object, fields);
  const auto is_list = [](const Json* value) { return value != nullptr && value->is_array(); };
  row.is_text = !is_list(text) && !is_list(prompt);
  row.has_prompt = prompt != nullptr;
  if (row.has_prompt) {
    for (const MediaNames& names : kMediaNames) {
      if (!fields.examples && object.contains(names.list) && !object[names.list].empty()) {
        refuse("it has \"", names.list, "\", but the model reads only text");
      }
    }
    append_field(*prompt, fields.prompt, fields, row);
    // The answer's first token needs one to follow, as it has in generation.
    if (row.is_text && row.tokens.empty()) row.tokens.push_back(kEndOfDocument);
    row.prompt_length = std::ssize(row.tokens);
  }
  if (text != nullptr) {
    append_field(*text, fields.text, fields, row);
    if (row.is_text && !row.tokens.empty()) row.tokens.push_back(kEndOfDocument);
  }
  if (fields.examples) {
    row.media =
        files_for_marks(row.tokens, {listed_files(object, "images"), listed_files(object, "audio")},
                        {"\"images\"", "\"audio\""});
  }
  const bool only_heads = teaches_heads && row.prompt_length > 0;
  if (row.has_prompt && !only_heads && std::ssize(row.tokens) <= larger(row.prompt_length, 1)) {
    refuse("its answer has no token to predict");
  }
  return row;
}

}  // namespace moiety
