#include "launcher/data/json_rows.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "launcher/data/text.h"
#include "runtime/core/error.h"

namespace moiety {
namespace {

void append_field(const nlohmann::json& value, const std::string& key, JsonRow& row) {
  if (value.is_string() != row.is_text || !(value.is_string() || value.is_array())) {
    refuse('"', key, "\" must be a string or a list of ids, and the same as the rest of its row");
  }
  if (row.is_text) {
    for (const char byte : value.get_ref<const std::string&>()) {
      row.tokens.push_back(static_cast<uint8_t>(byte));
    }
    return;
  }
  for (const nlohmann::json& id : value) {
    if (!id.is_number_unsigned() || id.get<uint64_t>() > INT32_MAX) {
      refuse('"', key, "\" holds ", id.is_number() ? id.dump() : concat("a JSON ", id.type_name()),
             ", which is not a token id");
    }
    row.tokens.push_back(id.get<int32_t>());
  }
}

JsonRow parse_row(std::string_view line, const RowFields& fields) {
  const auto object = nlohmann::json::parse(line, nullptr, false);
  if (!object.is_object()) refuse("it is not a whole JSON object on one line, in UTF-8");
  const auto text = object.find(fields.text);
  if (text == object.end()) {
    std::string keys;
    for (const auto& item : object.items()) keys += concat(" \"", item.key(), '"');
    refuse("it has no \"", fields.text,
           "\". Set the source's text_field to one of its keys:", keys);
  }
  JsonRow row;
  row.is_text = text->is_string();
  row.has_prompt = !fields.prompt.empty() && object.contains(fields.prompt);
  if (row.has_prompt) {
    for (const char* media : {"images", "audio"}) {
      if (object.contains(media) && !object[media].empty()) {
        refuse("it has \"", media, "\", but the model reads only text");
      }
    }
    append_field(object[fields.prompt], fields.prompt, row);
    // The answer's first token needs one to follow, as it has in generation.
    if (row.is_text && row.tokens.empty()) row.tokens.push_back(kEndOfDocument);
    row.prompt_length = std::ssize(row.tokens);
  }
  append_field(*text, fields.text, row);
  if (row.is_text && !row.tokens.empty()) row.tokens.push_back(kEndOfDocument);
  if (row.has_prompt && std::ssize(row.tokens) <= larger(row.prompt_length, 1)) {
    refuse("its answer has no token to predict");
  }
  return row;
}

}  // namespace

JsonRows::JsonRows(DataFile file, RowFields fields)
    : file_(std::move(file)), text_(checked_text(file_)), fields_(std::move(fields)) {
  if (skip_blanks(0) == std::ssize(text_)) refuse(name(), " is empty");
  const JsonRow first = row_at(skip_blanks(0));
  has_prompts_ = first.has_prompt;
  is_text_ = first.is_text;
}

std::string_view JsonRows::line_at(int64_t place) const {
  const std::string_view rest = text_.substr(place);
  return rest.substr(0, rest.find('\n'));
}

int64_t JsonRows::skip_blanks(int64_t place) const {
  return static_cast<int64_t>(std::min(text_.find_first_not_of(" \t\r\n", place), text_.size()));
}

std::string JsonRows::line_name(int64_t place) const {
  return concat(name(), ", line ", std::ranges::count(text_.substr(0, place), '\n') + 1);
}

JsonRow JsonRows::row_at(int64_t place) const {
  try {
    return parse_row(line_at(place), fields_);
  } catch (const InputError& error) {
    refuse(line_name(place), ": ", error.what());
  }
}

void JsonRows::each_row(const std::function<void(int64_t, JsonRow&)>& visit) const {
  for (int64_t place = skip_blanks(0); place < std::ssize(text_);
       place = skip_blanks(place + std::ssize(line_at(place)))) {
    JsonRow row = row_at(place);
    if (row.has_prompt != has_prompts_) {
      refuse(line_name(place), ": either every row has \"", fields_.prompt, "\" or none does");
    }
    if (row.is_text != is_text_) {
      refuse(line_name(place), ": either every row has strings or every row has ids");
    }
    if (!row.tokens.empty()) visit(place, row);
  }
}

}  // namespace moiety
