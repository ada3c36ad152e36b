#include "launcher/data/json_text.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <nlohmann/json.hpp>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_replace.h"
#include "runtime/base/error.h"

namespace moiety {
namespace {

using Json = nlohmann::json;

// Values that Python writes and the parser refuses. Each is rewritten as a string of kFlawMark and
// its name, and after parsing as a binary value, which no JSON text can give.
constexpr std::array<std::string_view, 4> kFlaws{"NaN", "Infinity", "a string that is not UTF-8",
                                                 "a string with half of a surrogate pair"};
constexpr std::string_view kFlawMark = "\uffff";

// The size of the string that starts `rest`, with its quotes.
size_t json_string_size(std::string_view rest) {
  for (size_t quote = rest.find('"', 1); quote != std::string_view::npos;
       quote = rest.find('"', quote + 1)) {
    const size_t backslashes = quote - 1 - rest.find_last_not_of('\\', quote - 1);
    if (backslashes % 2 == 0) return quote + 1;
  }
  return rest.size();
}

std::string_view flaw_of_word(std::string_view word) {
  if (word == "NaN") return kFlaws[0];
  if (word.starts_with('-')) word.remove_prefix(1);
  double number = 0;
  const bool overflows = word.find_first_of("eE") != std::string_view::npos &&
                         absl::SimpleAtod(std::string(word), &number) && std::isinf(number);
  return word == "Infinity" || overflows ? kFlaws[1] : "";
}

std::string_view flaw_of_string(std::string_view quoted) {
  if (Json::accept(quoted)) return "";
  std::string ascii(quoted);
  std::ranges::replace_if(ascii, [](char byte) { return static_cast<uint8_t>(byte) > 127; }, '?');
  if (Json::accept(ascii)) return kFlaws[2];
  absl::StrReplaceAll({{"\\ud", "\\u0"}, {"\\uD", "\\u0"}}, &ascii);
  return Json::accept(ascii) ? kFlaws[3] : "";
}

std::string with_flaws_marked(std::string_view rest, bool in_strings) {
  std::string marked;
  while (!rest.empty()) {
    const bool is_string = rest.front() == '"';
    const size_t size = is_string ? json_string_size(rest) : rest.find_first_of("\"{}[]:, \t\r\n");
    const std::string_view piece = rest.substr(0, std::max<size_t>(size, 1));
    const std::string_view flaw = !is_string   ? flaw_of_word(piece)
                                  : in_strings ? flaw_of_string(piece)
                                               : "";
    if (flaw.empty()) {
      marked += piece;
    } else {
      marked.append("\"").append(kFlawMark).append(flaw).append("\"");
    }
    rest.remove_prefix(piece.size());
  }
  return marked;
}

// Rows use their values, and the entries of those that are lists, but nothing deeper.
void turn_marks_into_flaws(Json& value, int levels = 2) {
  if (value.is_structured() && levels > 0) {
    for (Json& inner : value) turn_marks_into_flaws(inner, levels - 1);
  }
  if (!value.is_string()) return;
  const std::string_view text = value.get_ref<const std::string&>();
  if (!text.starts_with(kFlawMark)) return;
  const auto* flaw = std::ranges::find(kFlaws, text.substr(kFlawMark.size()));
  if (flaw != kFlaws.end()) value = Json::binary({static_cast<uint8_t>(flaw - kFlaws.begin())});
}

Json parse_with_flaws(std::string_view text) {
  // Looking into every string is slow, and NaN is the usual flaw.
  Json value = Json::parse(with_flaws_marked(text, false), nullptr, false);
  if (!value.is_discarded()) return value;
  const std::string marked = with_flaws_marked(text, true);
  try {
    return Json::parse(marked);
  } catch (const Json::parse_error& error) {
    if (error.byte > marked.size()) refuse("its JSON is cut short, or goes on in another line");
    refuse("it is not valid JSON", marked == text ? concat(", at its byte ", error.byte) : "");
  } catch (const Json::out_of_range&) {
    refuse("it has a number that is too large");
  }
}

}  // namespace

Json parse_json(std::string_view text) {
  // The parser would take a zero byte for the end.
  if (text.find('\0') != std::string_view::npos) refuse("it has a zero byte");
  Json value = Json::parse(text, nullptr, false);
  if (!value.is_discarded()) return value;
  value = parse_with_flaws(text);
  turn_marks_into_flaws(value);
  return value;
}

std::string described(const Json& value) {
  if (value.is_binary()) return std::string(kFlaws.at(value.get_binary().front()));
  return value.is_number() ? value.dump() : concat("a JSON ", value.type_name());
}

std::string quoted_key(const std::string& key) {
  constexpr size_t kLongest = 60;
  const auto is_plain = [](char byte) { return byte >= ' ' && byte != '"' && byte != '\\'; };
  if (key.size() <= kLongest && std::ranges::all_of(key, is_plain)) return '"' + key + '"';
  return Json(key.substr(0, kLongest)).dump(-1, ' ', false, Json::error_handler_t::replace);
}

size_t json_element_size(std::string_view rest) {
  int64_t depth = 0;
  for (size_t place = 0; place < rest.size(); ++place) {
    const char next = rest[place];
    if (depth == 0 && (next == ',' || next == ']')) return place;
    if (next == '"') place += json_string_size(rest.substr(place)) - 1;
    if (next == '{' || next == '[') ++depth;
    if (next == '}' || next == ']') depth = std::max<int64_t>(depth - 1, 0);
  }
  return rest.size();
}

}  // namespace moiety
