#include "launcher/data/patterns.h"

#include <glob.h>

#include <algorithm>
#include <set>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "runtime/base/error.h"

namespace moiety {
namespace {

using Names = std::vector<std::string>;

constexpr int64_t kMostNames = 1'000'000;

void check_name_count(size_t count) {
  if (count > kMostNames) refuse("a pattern stands for over ", kMostNames, " names");
}

// "08..10" gives 08, 09 and 10, and "0..4..2" gives 0, 2 and 4. Empty if it is no range.
Names numbers_of_range(const std::string& range) {
  const Names parts = absl::StrSplit(range, "..");
  if (parts.size() != 2 && parts.size() != 3) return {};
  std::array<int64_t, 3> values{0, 0, 1};
  size_t width = 0;
  for (size_t index = 0; index < parts.size(); ++index) {
    const std::string& part = parts[index];
    if (!std::ranges::all_of(part, absl::ascii_isdigit) ||
        !absl::SimpleAtoi(part, &values[index])) {
      return {};
    }
    if (index < 2 && part.size() > 1 && part[0] == '0') {
      width = std::max(parts[0].size(), parts[1].size());
    }
  }
  const auto [first, last, step] = values;
  const int64_t steps = std::abs(last - first) / std::max<int64_t>(step, 1);
  check_name_count(steps);
  Names numbers;
  for (int64_t index = 0; index <= steps; ++index) {
    const int64_t number = first + (first < last ? index : -index) * std::max<int64_t>(step, 1);
    numbers.push_back(absl::StrFormat("%0*d", width, number));
  }
  return numbers;
}

// Adds what a pattern stands for once its braces are spelt out.
void expand_braces(const std::string& pattern, Names& names) {
  Names choices;
  size_t open = 0;
  size_t start = 0;
  int depth = 0;
  for (size_t place = 0; place < pattern.size(); ++place) {
    const char next = pattern[place];
    if (next == '\\') ++place;
    if (next == '{' && depth++ == 0) start = (open = place) + 1;
    if (depth == 1 && (next == ',' || next == '}')) {
      choices.push_back(pattern.substr(start, place - start));
      start = place + 1;
    }
    if (next != '}' || depth == 0 || --depth > 0) continue;
    const Names numbers = choices.size() == 1 ? numbers_of_range(choices[0]) : Names();
    for (const std::string& choice : numbers.empty() ? choices : numbers) {
      expand_braces(pattern.substr(0, open) + choice + pattern.substr(start), names);
    }
    return;
  }
  names.push_back(pattern);
  check_name_count(names.size());
}

Names glob_matches(const std::string& pattern) {
  glob_t found{};
  const absl::Cleanup freer = [&] { globfree(&found); };
  if (glob(pattern.c_str(), GLOB_NOSORT, nullptr, &found) != 0) return {};
  return {found.gl_pathv, found.gl_pathv + found.gl_pathc};
}

// A part that is "**" stands for any number of folders, as it does for moiety-tokenize.
Names deep_matches(const std::string& pattern) {
  const size_t stars = ("/" + pattern).find("/**/");
  if (stars == std::string::npos) return glob_matches(pattern);
  Names all;
  size_t folders = 0;
  for (std::string above = pattern.substr(0, stars);; above += "*/") {
    const Names some = deep_matches(above + pattern.substr(stars + 3));
    all.insert(all.end(), some.begin(), some.end());
    const size_t deeper = glob_matches(above + "*/").size();
    if (deeper == 0) return all;
    check_name_count(folders += deeper);
  }
}

bool is_megatron_prefix(const std::string& path) {
  return is_there(path + ".bin") || is_there(path + ".idx");
}

Names matches_of(const std::string& pattern) {
  Names members;
  expand_braces(pattern, members);
  // After a wildcard, as in *.{txt,md}, braces only say what may match.
  const bool needs_all = members.size() > 1 && pattern.find('{') < pattern.find_first_of("*?[");
  Names all;
  Names missing;
  for (const std::string& member : members) {
    Names some = deep_matches(member);
    if (some.empty() && is_megatron_prefix(member)) some = {member + ".bin"};
    if (some.empty()) missing.push_back(member);
    all.insert(all.end(), some.begin(), some.end());
  }
  if (needs_all && !missing.empty()) {
    refuse("no file matches ", missing.front(), ", which ", pattern, " names",
           missing.size() > 1 ? concat(", nor ", missing.size() - 1, " more of its names") : "");
  }
  if (all.empty()) refuse("no file matches ", pattern);
  return all;
}

}  // namespace

bool is_there(const std::filesystem::path& path) {
  std::error_code unreadable;
  return std::filesystem::exists(path, unreadable);
}

std::vector<std::filesystem::path> files_named_by(const std::string& path) {
  Names named{path};
  if (!is_there(path)) {
    if (is_megatron_prefix(path)) return {path + ".bin"};
    if (path.find_first_of("*?[{") != std::string::npos) named = matches_of(path);
  }
  std::set<std::filesystem::path> files;
  for (std::filesystem::path file : named) {
    files.insert(file.extension() == ".idx" && is_there(file) ? file.replace_extension(".bin")
                                                              : file);
  }
  return {files.begin(), files.end()};
}

}  // namespace moiety
