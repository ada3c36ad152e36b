#include "launcher/data/json_rows.h"

#include <algorithm>
#include <filesystem>
#include <nlohmann/json.hpp>

#include "launcher/data/text.h"

namespace moiety {

JsonRows::JsonRows(DataFile file, RowFields fields)
    : file_(std::move(file)), text_(checked_text(file_)), fields_(std::move(fields)) {
  if (skip_blanks(0) == std::ssize(text_)) refuse(name(), " is empty");
  if (fields_.examples && has_only_documents()) fields_ = {fields_.text, fields_.prompt};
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

int64_t JsonRows::next_line(int64_t place) const {
  return skip_blanks(place + std::ssize(line_at(place)));
}

bool JsonRows::has_only_documents() const {
  for (int64_t place = skip_blanks(0); place < std::ssize(text_); place = next_line(place)) {
    const auto object = naming_row(place, [&] { return parse_json_object(line_at(place)); });
    const auto has = [&](const std::string& key) { return object.contains(key); };
    if (has("images") || has("audio") || (!fields_.prompt.empty() && has(fields_.prompt)) ||
        (fields_.label && has("label")) || (fields_.action && has("action"))) {
      return false;
    }
  }
  return true;
}

std::string JsonRows::row_name(int64_t place) const {
  return concat(name(), ", line ", std::ranges::count(text_.substr(0, place), '\n') + 1);
}

JsonRow JsonRows::row_at(int64_t place) const {
  JsonRow row =
      naming_row(place, [&] { return parse_row(parse_json_object(line_at(place)), fields_); });
  for (MediaFile& file : row.media) {
    file.name = std::filesystem::path(name()).parent_path() / file.name;
  }
  return row;
}

void JsonRows::each_row(const Visit& visit) const {
  for (int64_t place = skip_blanks(0); place < std::ssize(text_); place = next_line(place)) {
    JsonRow row = row_at(place);
    if (row.has_prompt != has_prompts_ && !fields_.examples) {
      refuse(row_name(place), ": either every row has \"", fields_.prompt, "\" or none does");
    }
    check_like_first(place, row);
    if (!row.tokens.empty()) visit(place, row);
  }
}

}  // namespace moiety
